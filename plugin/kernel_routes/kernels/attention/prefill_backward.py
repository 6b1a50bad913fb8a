"""The gradients of prefill attention, by torch's kernels from our output and log-sum-exp."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from kernel_routes.kernels.attention.prefill_attention import DenseBatch

Gradients = tuple[Tensor, Tensor, Tensor]  # Of q, k and v.
_MOST_SCORES = 1 << 26  # That the fallback holds at a time.


class Forward(NamedTuple):
    batch: DenseBatch
    out: Tensor
    logsumexp: Tensor  # [heads, tokens], with the sinks.
    query_slices: list[slice]
    key_slices: list[slice]


def _lengths(slices: list[slice]) -> list[int]:
    return [each.stop - each.start for each in slices]


def _as_rectangle(x: Tensor, sequences: int) -> Tensor:
    """[sequences, heads, length, ...]"""
    return torch.unflatten(x, 0, (sequences, -1)).transpose(1, 2)


def _suits_cudnn(forward: Forward) -> bool:
    """Whether the batch is one that torch's own attention would give to cuDNN."""
    batch = forward.batch
    lengths = _lengths(forward.query_slices)
    is_square = len({*lengths, *_lengths(forward.key_slices)}) == 1
    if not is_square or batch.window < lengths[0]:
        return False
    tensors = batch.q, batch.k, batch.v
    q, k, v = (_as_rectangle(x.detach(), len(lengths)).requires_grad_() for x in tensors)
    with torch.enable_grad():
        choice = torch._fused_sdp_choice(q, k, v, is_causal=True, enable_gqa=True)
    return bool(choice == SDPBackend.CUDNN_ATTENTION.value)


def _by_cudnn(forward: Forward, gradient: Tensor) -> Gradients:
    batch = forward.batch
    sequences = len(forward.query_slices)
    length = len(batch.q) // sequences
    tensors = gradient, batch.q, batch.k, batch.v, forward.out
    logsumexp = _as_rectangle(forward.logsumexp.T[..., None], sequences).contiguous()
    unused_seed = gradient.new_empty((), dtype=torch.int64)
    found = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *(_as_rectangle(x, sequences) for x in tensors),
        logsumexp,
        philox_seed=unused_seed,
        philox_offset=unused_seed,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=length,
        max_k=length,
        dropout_p=0.0,
        is_causal=True,
        scale=batch.scale,
    )
    of_q, of_k, of_v = (x.transpose(1, 2).flatten(0, 1) for x in found)
    return of_q, of_k, of_v


def _by_flash(forward: Forward, gradient: Tensor) -> Gradients:
    batch = forward.batch
    longest_keys = max(_lengths(forward.key_slices))
    has_window = batch.window < longest_keys
    of_q, of_k, of_v = torch.ops.aten._flash_attention_backward(
        gradient,
        batch.q,
        batch.k,
        batch.v,
        forward.out,
        forward.logsumexp,
        cum_seq_q=batch.query_starts,
        cum_seq_k=batch.key_starts,
        max_q=max(_lengths(forward.query_slices)),
        max_k=longest_keys,
        dropout_p=0.0,
        is_causal=not has_window,
        rng_state=gradient.new_empty(2, dtype=torch.uint64),
        unused=gradient.new_empty((), dtype=torch.uint64),
        scale=batch.scale,
        window_size_left=batch.window - 1 if has_window else None,
        window_size_right=0 if has_window else None,
    )
    return of_q, of_k, of_v


def _add_chunk(
    sums: Gradients, forward: Forward, gradient: Tensor, queries: slice, keys: slice
) -> None:
    """The queries are those of the last of these keys."""
    batch = forward.batch
    k = batch.k[keys].float()
    v = batch.v[keys].float()
    heads = k.shape[1], -1
    q = batch.q[queries].float().unflatten(1, heads)
    of_out = gradient[queries].float().unflatten(1, heads)
    out = forward.out[queries].float().unflatten(1, heads)

    scores = torch.einsum("qhgd,khd->hgqk", q, k) * batch.scale
    slopes: Tensor | float = batch.scale
    if batch.softcap:
        squashed = torch.tanh(scores / batch.softcap)
        scores = batch.softcap * squashed
        slopes = batch.scale * (1 - squashed.square())
    positions = torch.arange(len(k), device=k.device)
    distances = positions[-len(q) :, None] - positions
    scores.masked_fill_((distances < 0) | (distances >= batch.window), -torch.inf)
    weights = torch.exp(scores - forward.logsumexp[:, queries, None].unflatten(0, heads))

    of_weights = torch.einsum("qhgd,khd->hgqk", of_out, v)
    means = torch.einsum("qhgd,qhgd->hgq", of_out, out)
    of_scores = weights * (of_weights - means[..., None]) * slopes
    of_q, of_k, of_v = sums
    of_q[queries] = torch.einsum("hgqk,khd->qhgd", of_scores, k).flatten(1, 2)
    of_k[keys] += torch.einsum("hgqk,qhgd->khd", of_scores, q)
    of_v[keys] += torch.einsum("hgqk,qhgd->khd", weights, of_out)


def _by_chunks(forward: Forward, gradient: Tensor) -> Gradients:
    """In FP32, for the CPU and for a soft cap, which none of torch's kernels has."""
    batch = forward.batch
    of_q = torch.zeros_like(batch.q)
    of_k = torch.zeros_like(batch.k, dtype=torch.float32)
    of_v = torch.zeros_like(batch.v, dtype=torch.float32)
    for queries, keys in zip(forward.query_slices, forward.key_slices, strict=True):
        query_scores = batch.q.shape[1] * (keys.stop - keys.start)
        chunk_tokens = max(1, _MOST_SCORES // max(1, query_scores))
        offset = keys.stop - queries.stop  # From a query's index to its own key's.
        for start in range(queries.start, queries.stop, chunk_tokens):
            end = min(start + chunk_tokens, queries.stop)
            seen = slice(max(start + offset - batch.window + 1, keys.start), end + offset)
            _add_chunk((of_q, of_k, of_v), forward, gradient, slice(start, end), seen)
    return of_q, of_k.to(batch.k.dtype), of_v.to(batch.v.dtype)


def gradients(forward: Forward, gradient: Tensor) -> Gradients:
    batch = forward.batch
    query_lengths = _lengths(forward.query_slices)
    key_lengths = _lengths(forward.key_slices)
    if sum(query_lengths) != len(batch.q) or sum(key_lengths) != len(batch.k):
        raise ValueError("For a gradient, the starts must rise from 0 to the number of tokens.")
    if any(queries > keys for queries, keys in zip(query_lengths, key_lengths, strict=True)):
        raise ValueError("For a gradient, no sequence may have more queries than keys.")
    if not gradient.is_cuda or batch.softcap:
        return _by_chunks(forward, gradient)
    if _suits_cudnn(forward):
        return _by_cudnn(forward, gradient.contiguous())
    return _by_flash(forward, gradient.contiguous())


def sink_gradient(forward: Forward, gradient: Tensor, sinks: Tensor) -> Tensor:
    means = torch.einsum("qhd,qhd->hq", gradient.float(), forward.out.float())
    weights = torch.exp(sinks.float()[:, None] - forward.logsumexp)
    return -(weights * means).sum(1).to(sinks.dtype)
