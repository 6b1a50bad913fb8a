"""Causal attention on dense keys and values, with the bits of `paged_attention`, and autograd.

A query's bits do not depend on the batch, the other queries of its sequence or the other heads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.formats.kv_cache import check_aligned
from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.attention import prefill_attention as kernel
from kernel_routes.kernels.attention import prefill_attention_cpu, prefill_backward
from kernel_routes.kernels.attention.prefill_attention import DenseBatch
from kernel_routes.kernels.attention.prefill_attention_cpu import token_slices
from kernel_routes.ops import gradients, library
from kernel_routes.ops.kv_cache import check_indices
from kernel_routes.ops.paged_attention import MAX_ROWS, check_scores, window_keys


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.dtype not in DTYPES or len({(x.dtype, x.device) for x in (q, k, v)}) > 1:
        raise TypeError("q, k and v must be all bfloat16 or all float16, on one device.")
    is_shaped = q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2]
    if not is_shaped or 0 in k.shape[1:] or q.shape[1] % k.shape[1]:
        raise ValueError(
            "q, k and v must be [tokens, heads, head size], with k and v alike and a whole number "
            f"of query heads to each of theirs. Got {list(q.shape)}, {list(k.shape)} and "
            f"{list(v.shape)}."
        )
    if len(q) > 0 and len(k) == 0:
        raise ValueError("There are queries but no keys.")
    if max(len(q) * (q.shape[1] // k.shape[1]), len(k)) >= MAX_ROWS:
        raise ValueError(f"Tokens times the group must be fewer than {MAX_ROWS:,}.")


def _check_starts(batch: DenseBatch) -> None:
    device = batch.q.device
    check_indices("query_starts", batch.query_starts, torch.int32, device)
    check_indices("key_starts", batch.key_starts, torch.int32, device)
    sequences = len(batch.query_starts) - 1
    if sequences < 1 or len(batch.key_starts) != sequences + 1:
        raise ValueError(
            "query_starts and key_starts must each hold every sequence's start and then the end. "
            f"They have {len(batch.query_starts)} and {len(batch.key_starts)} entries."
        )
    if batch.first_positions is not None:
        check_indices("first_positions", batch.first_positions, torch.int32, device)
        if len(batch.first_positions) != sequences:
            raise ValueError(
                f"{sequences} sequences need as many first_positions, "
                f"not {len(batch.first_positions)}."
            )


def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    first_positions: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> list[Tensor]:
    """The output, and the log-sum-exp of the scores as [heads, tokens]."""
    starts = query_starts, key_starts, first_positions
    _check_heads(q, k, v)
    _check_starts(DenseBatch(q, k, v, *starts, sinks, scale, window, softcap))
    check_scores(q, scale, softcap, sinks)
    return [q.new_empty(q.shape), q.new_empty((q.shape[1], len(q)), dtype=torch.float32)]


def _prepare_batch(out: Tensor, batch: DenseBatch) -> kernel.Fill:
    device = devices.index_of(batch.q)
    if device is None:
        return prefill_attention_cpu.fill
    for name, x in (("q", batch.q), ("k", batch.k), ("v", batch.v)):
        check_aligned(name, x)
    return kernel.prepare(device, out, batch)


def _prepare(like_outs: list[Tensor], *example: Any) -> library.Fill:
    fill_batch = _prepare_batch(like_outs[0], DenseBatch(*example))

    def fill(outs: list[Tensor], *arguments: Any) -> None:
        out, logsumexp = outs
        fill_batch(out, logsumexp, DenseBatch(*arguments))

    return fill


_OP = library.prepared_op("prefill_attention", _outputs, _prepare)


def _plan_into(out: Tensor, *example: Any) -> library.Run:
    like_out, _ = _outputs(*example)
    layout = like_out.shape, like_out.dtype, like_out.device
    if (out.shape, out.dtype, out.device) != layout or not out[:1].is_contiguous():
        raise ValueError(
            "out must have q's shape, type and device, and each token's heads adjacent."
        )
    if out.numel() == 0:
        return lambda *_: None
    check_aligned("out", out)
    fill_batch = _prepare_batch(out, DenseBatch(*example))

    def fill(out: Tensor, batch: DenseBatch) -> None:
        fill_batch(out, out.new_empty((out.shape[1], len(out)), dtype=torch.float32), batch)

    return fill


class _PrefillAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        batch = DenseBatch(*arguments)
        out, logsumexp = _OP(*batch)
        *tensors, ctx.scale, ctx.window, ctx.softcap = batch
        ctx.save_for_backward(out, logsumexp, *tensors)
        # The backward needs the lengths on the host. Asking now saves it from draining the GPU.
        starts = torch.stack((batch.query_starts, batch.key_starts))
        ctx.host_starts = starts.to("cpu", non_blocking=True)
        ctx.copied = torch.cuda.current_stream(out.device).record_event() if out.is_cuda else None
        result: Tensor = out
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, logsumexp, *tensors = ctx.saved_tensors
        batch = DenseBatch._make((*tensors, ctx.scale, ctx.window, ctx.softcap))
        if ctx.copied is not None:
            ctx.copied.synchronize()
        query_starts, key_starts = ctx.host_starts
        query_slices = token_slices(query_starts, len(batch.q))
        key_slices = token_slices(key_starts, len(batch.k))
        if batch.sinks is not None:
            logsumexp = torch.logaddexp(logsumexp, batch.sinks.float()[:, None])
        forward = prefill_backward.Forward(batch, out, logsumexp, query_slices, key_slices)
        with torch.autocast(gradient.device.type, enabled=False):
            of_qkv = prefill_backward.gradients(forward, gradient)
            of_sinks = None
            if batch.sinks is not None:
                of_sinks = prefill_backward.sink_gradient(forward, gradient, batch.sinks)
        return *of_qkv, None, None, None, of_sinks, None, None, None


def prefill_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    *,
    first_positions: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """q, k, v and the result are [tokens, heads, head size], with the sequences end to end.

    Sequence i has rows `query_starts[i]` to `query_starts[i + 1]` of q, which are the last of its
    rows of k and v, given likewise by `key_starts`. Where a window has dropped its earlier keys,
    `first_positions[i]` is how many. The rest is as for `paged_attention`. A call with `out` has no
    gradient, and is not for torch.compile to trace.
    """
    if scale is None:
        scale = q.shape[-1] ** -0.5
    starts = query_starts, key_starts, first_positions
    options = float(scale), window_keys(window), float(softcap)
    batch = DenseBatch(q, k, v, *starts, sinks, *options)
    is_differentiated = gradients.is_wanted(q, k, v, sinks)
    if out is None:
        result: Tensor = _PrefillAttention.apply(*batch) if is_differentiated else _OP(*batch)[0]
        return result
    if is_differentiated:
        raise ValueError("A call with `out` has no gradient, but its operands require one.")
    arguments = out, *batch
    fill = library.find_plan(prefill_attention, arguments, _plan_into, arguments, is_eager=False)
    assert fill is not None
    fill(out, batch)
    return out
