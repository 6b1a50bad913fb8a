"""The self-test of attention under a fixed order: decode must have the bits of prefill."""

from collections.abc import Iterator

import torch
from torch.nn.functional import scaled_dot_product_attention

from kernel_routes.autotune import scratch, self_check
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.formats.kv_cache import PlainKVCache
from kernel_routes.layers.attention.paged import PagedAttention
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.ops.paged_attention import AttentionSchedule, paged_attention
from kernel_routes.ops.prefill_attention import prefill_attention
from kernel_routes.tiles import ceil_div

_LEAST_TOKENS = 272  # More than two spans.
_QUERIES = 20


def one_order(device: torch.device, shape: AttentionShape, dtype: torch.dtype) -> None:
    """On one KV head, with its group of query heads."""
    group = shape.query_heads // shape.kv_heads
    pages = ceil_div(_LEAST_TOKENS, shape.page_size)
    tokens = pages * shape.page_size
    q = scratch.values(device, dtype, _QUERIES, group, shape.head_size)
    k, v = scratch.values(device, dtype, 2, tokens, 1, shape.head_size)
    query_starts, key_starts = q.new_tensor([[0, _QUERIES], [0, tokens]], dtype=torch.int32)
    prefilled = prefill_attention(q, k, v, query_starts, key_starts, window=shape.window)

    what = f"attention at head size {shape.head_size}"
    positions = torch.arange(tokens, device=device)
    distances = positions[-_QUERIES:, None] - positions
    is_seen = (distances >= 0) & (distances < (shape.window or tokens))
    queries, keys, values = (x.float().transpose(0, 1) for x in (q, k, v))
    stock = scaled_dot_product_attention(queries, keys, values, is_seen, enable_gqa=True)
    self_check.require_close(what, prefilled, stock.transpose(0, 1))

    cache = PlainKVCache(*(x.view(pages, 1, -1, shape.head_size) for x in (k, v)))
    schedule = AttentionSchedule(
        cache, query_heads=group, max_sequences=_QUERIES, max_length=tokens, window=shape.window
    )
    numbers = positions.int()
    schedule.update(numbers[: _QUERIES + 1], numbers[-_QUERIES:] + 1)
    block_table = numbers[:pages].repeat(_QUERIES, 1)
    if not torch.equal(paged_attention(q, cache, block_table, schedule), prefilled):
        raise self_check.failure(what, "decode and prefill gave other bits")


def of(attention: PagedAttention) -> Iterator[SelfTest]:
    shapes = dict.fromkeys(layer.shape for layer in attention.layers.values())
    return (SelfTest(one_order, (shape, attention.dtype)) for shape in shapes)
