"""Attention in float64, with each query's keys picked out and no mask."""

import itertools

import torch
from torch import Tensor


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """q is [queries, heads, D]. k and v are [keys, fewer heads, D]."""
    grouped = q.double().unflatten(1, (k.shape[1], -1))
    weights = (scale * torch.einsum("qhgd,khd->qhgk", grouped, k.double())).softmax(-1)
    return torch.einsum("qhgk,khd->qhgd", weights, v.double()).flatten(1, 2)


def audio(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, softmax_scale: float, max_seqlen: int
) -> Tensor:
    clips = itertools.starmap(slice, itertools.pairwise(cu_seqlens.tolist()))
    return torch.cat([_attend(q[c], k[c], v[c], softmax_scale) for c in clips]).to(q.dtype)


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    page_table: Tensor,
    softmax_scale: float,
) -> Tensor:
    out = torch.empty_like(q)
    for i, length in enumerate(cache_seqlens.tolist()):
        keys, values = (x[page_table[i]].flatten(0, 1)[:length] for x in (k_cache, v_cache))
        out[i] = _attend(q[i, None], keys, values, softmax_scale)[0]
    return out


def _sparse(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, cu_q: Tensor, cu_k: Tensor, scale: float
) -> Tensor:
    out = torch.empty_like(q)
    for i, (start, end) in enumerate(itertools.pairwise(cu_q.tolist())):
        for t in range(start, end):
            keys = indices[t][indices[t] >= 0].long() + cu_k[i]
            out[t] = _attend(q[t, None], k[keys], v[keys], scale)[0]
    return out


def sparse_gqa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_k: int,
    indices: Tensor,
    cu_seqlens: Tensor,
    scale: float,
) -> Tensor:
    return _sparse(q, k, v, indices, cu_seqlens, cu_seqlens, scale)


def sparse_gqa_cached(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    kv_lens: Tensor,
    scale: float,
) -> Tensor:
    return _sparse(q, k, v, indices, cu_q, cu_k, scale)


def sparse_mla(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, attn_sink: Tensor, topk_length: Tensor
) -> Tensor:
    out = torch.empty_like(q)
    for t, length in enumerate(topk_length.tolist()):
        listed = indices[t, 0, :length].long()
        latents = kv[listed[(listed >= 0) & (listed < len(kv))], 0].double()
        # The sink takes a share of the softmax, and has no value.
        logits = torch.cat([sm_scale * q[t].double() @ latents.T, attn_sink.double()[:, None]], 1)
        out[t] = logits.softmax(1)[:, :-1] @ latents
    return out


def _window(position: int, size: int, extent: int, is_causal: bool) -> slice:
    if is_causal:
        return slice(max(0, position + 1 - size), position + 1)
    start = max(0, min(position - size // 2, extent - size))
    return slice(start, start + size)


def neighbourhood(
    q: Tensor, k: Tensor, v: Tensor, frames: int, rows: int, columns: int, is_causal: bool
) -> Tensor:
    out, sizes, causal = torch.empty_like(q), (frames, rows, columns), (is_causal, False, False)
    for at in itertools.product(*map(range, q.shape[:4])):
        window = tuple(map(_window, at[1:], sizes, q.shape[1:4], causal))
        keys, values = k[at[0]][window].flatten(0, 2), v[at[0]][window].flatten(0, 2)
        out[at] = _attend(q[at][None], keys, values, q.shape[-1] ** -0.5)[0]
    return out
