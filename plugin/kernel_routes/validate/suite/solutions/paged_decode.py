"""Decode attention on a paged KV cache. What an engine does once a step is prepared."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kernel_routes import ops
from kernel_routes.validate.suite.solutions.operands import dense

Run = Callable[..., Tensor]


def packed(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, page_table: Tensor, scale: float
) -> Run:
    pages, page_size, kv_heads, head_size = k.shape
    cache = ops.PagedKVCache(pages, kv_heads, head_size, page_size=page_size, device=q.device)
    cache.write(k.flatten(0, 1), v.flatten(0, 1), torch.arange(pages * page_size, device=q.device))
    longest = page_table.shape[1] * page_size
    attention = ops.DecodeAttention(cache, q.shape[1], max_sequences=len(q), max_length=longest)
    attention.plan(page_table, lengths)
    return lambda q, *_: attention(q, scale=scale)


def sdpa(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, page_table: Tensor, scale: float) -> Run:
    """It has no pages, so it reads a dense copy of each sequence."""
    sequences = [
        [x[pages].flatten(0, 1)[None, :length].transpose(1, 2) for x in (k, v)]
        for pages, length in zip(page_table, lengths.tolist(), strict=True)
    ]

    def run(q: Tensor, *_: object) -> Tensor:
        outs = [
            scaled_dot_product_attention(query, keys, values, scale=scale, enable_gqa=True)
            for query, (keys, values) in zip(q[:, None, :, None], sequences, strict=True)
        ]
        return torch.cat(outs)[:, :, 0]

    return run


def vllm_flash(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, page_table: Tensor, scale: float
) -> Run:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    k, v, lengths, page_table = dense(k, v, lengths, page_table)
    _, page_size, kv_heads, head_size = k.shape
    longest = int(lengths.max())
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    version = 3 if torch.cuda.get_device_capability()[0] == 9 else 2
    schedule = None
    if version == 3:
        sizes = len(q), 1, longest, q.shape[1], kv_heads, head_size
        schedule = get_scheduler_metadata(
            *sizes, lengths, cu_seqlens_q=starts, page_size=page_size, causal=True
        )
    settings = {
        "seqused_k": lengths,
        "softmax_scale": scale,
        "causal": True,
        "block_table": page_table,
        "scheduler_metadata": schedule,
        "fa_version": version,
    }
    return lambda q, *_: flash_attn_varlen_func(*dense(q), k, v, 1, starts, longest, **settings)


def sglang_flash(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, page_table: Tensor, scale: float
) -> Run:
    from sglang.kernels.ops.attention.flash_attention_v3 import flash_attn_with_kvcache

    k, v, lengths, page_table = dense(k, v, lengths, page_table)
    settings = {
        "cache_seqlens": lengths,
        "page_table": page_table,
        "cu_seqlens_q": torch.arange(len(q) + 1, dtype=torch.int32, device=q.device),
        "max_seqlen_q": 1,
        "softmax_scale": scale,
        "causal": True,
    }
    return lambda q, *_: flash_attn_with_kvcache(*dense(q), k, v, **settings)
