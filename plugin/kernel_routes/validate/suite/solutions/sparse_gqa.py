"""Grouped-query attention over the keys that the QSA indexer chose."""

import torch
from torch import Tensor

from kernel_routes.validate.suite.solutions import masked
from kernel_routes.validate.suite.solutions.operands import dense


def _key_rows(indices: Tensor, cu_q: Tensor, cu_k: Tensor) -> Tensor:
    """Indices count from their sequence's first key, and these from the first of all."""
    rows = indices + cu_k[masked.sequence_of(len(indices), cu_q), None]
    return rows.where(indices >= 0, -1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, scale: float) -> Tensor:
    mask = masked.mask_of(rows, rows >= 0, len(k))
    return masked.attend(q[None], k[None], v[None], mask, scale)[0]


def _vllm(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, scale: float) -> Tensor:
    """Its cache is paged, its scale is fixed, and it applies a gate, which is held open."""
    from vllm.models.qwen4_exp.nvidia.ops.qsa import qsa_sparse_paged_attention

    q, k, v, rows = dense(q * (scale * q.shape[2] ** 0.5), k, v, rows)
    out: Tensor = qsa_sparse_paged_attention(
        q,
        k[:, None],
        v[:, None],
        rows,
        block_table=rows.new_zeros((1, 1)),
        token_to_req=rows.new_zeros(len(q)),
        use_prefill_config=True,
        output_gate=torch.full_like(q, 30),
        valid_counts=(rows >= 0).sum(1, dtype=torch.int32),
    )
    return out


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, longest: int, indices: Tensor, starts: Tensor, scale: float
) -> Tensor:
    return _sdpa(q, k, v, _key_rows(indices, starts, starts), scale)


def vllm_triton(
    q: Tensor, k: Tensor, v: Tensor, longest: int, indices: Tensor, starts: Tensor, scale: float
) -> Tensor:
    return _vllm(q, k, v, _key_rows(indices, starts, starts), scale)


def sglang_triton(
    q: Tensor, k: Tensor, v: Tensor, longest: int, indices: Tensor, starts: Tensor, scale: float
) -> Tensor:
    from sglang.srt.layers.attention.qsa.sparse_attn import sparse_gqa_fwd_interface_triton

    out: Tensor = sparse_gqa_fwd_interface_triton(
        *dense(q, k, v), longest, *dense(indices, starts), scale
    )
    return out


def sdpa_cached(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    kv_lens: Tensor,
    scale: float,
) -> Tensor:
    return _sdpa(q, k, v, _key_rows(indices, cu_q, cu_k), scale)


def vllm_triton_cached(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    kv_lens: Tensor,
    scale: float,
) -> Tensor:
    return _vllm(q, k, v, _key_rows(indices, cu_q, cu_k), scale)


def sglang_triton_cached(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    kv_lens: Tensor,
    scale: float,
) -> Tensor:
    from sglang.srt.layers.attention.qsa.sparse_attn import sparse_gqa_fwd_interface_triton_ck

    # A bound on the longest chunk spares the kernel its host sync.
    out: Tensor = sparse_gqa_fwd_interface_triton_ck(
        *dense(q, k, v, indices, cu_q, cu_k, kv_lens), scale, max_q=len(q)
    )
    return out
