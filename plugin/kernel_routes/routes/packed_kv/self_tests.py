"""The self-check of packed-kv."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from kernel_routes.autotune import scratch, self_check
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.formats.kv_cache import has_overflowed
from kernel_routes.kernels.attention.rope_kv_write import rotate_on_cpu
from kernel_routes.layers.attention.paged import longest_decode_query, query_classes
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.layers.fusion import rope
from kernel_routes.ops.kv_cache import copy_kv_pages, zero_kv_pages
from kernel_routes.ops.rope_kv_write import HeadNorms, Rotary, rope_and_write_kv_cache
from kernel_routes.routes.packed_kv.scratch_batch import ScratchBatch, holds

_LENGTHS = (1, 37, 300)  # Several blocks share the longest, so their sums are merged.


def cache_and_attention(device: torch.device, shape: AttentionShape) -> None:
    what = f"a KV cache of {shape.kv_heads} heads of {shape.head_size}"
    batch = ScratchBatch(shape, _LENGTHS, device, overflows=True)
    (cache,) = batch.packed
    keys, values = batch.keys[0], batch.values[0]
    if not holds(cache, keys, values):
        raise self_check.failure(what, "it did not unpack to the bits that were written")
    self_check.require_close(f"attention on {what}", batch.attention([cache])(0), batch.exact())

    source, destination = torch.arange(2, device=device).split(1)  # Its first token overflows.
    copy_kv_pages(cache, source, destination)
    zero_kv_pages(cache, source)
    for plain in (keys, values):
        plain[1] = plain[0]
        plain[0] = 0
    if not holds(cache, keys, values):
        raise self_check.failure(what, "a page that was copied or zeroed has other bits")
    cache.pool.reclaim()
    if cache.pool.current_stats().entries_in_use != int(has_overflowed(cache.slots).sum()):
        raise self_check.failure(what, "a page that was copied or zeroed has other pool entries")


def _rotary(table: torch.Tensor, weights: torch.Tensor, has_norms: bool) -> Rotary:
    return Rotary(table, norms=HeadNorms(weights[0], weights[1], 1e-6) if has_norms else None)


def rope_and_write(
    device: torch.device, shape: AttentionShape, has_norms: bool, table_dtype: torch.dtype
) -> None:
    what = f"RoPE and the cache write on heads of {shape.head_size}"
    batch = ScratchBatch(shape, _LENGTHS[1:2], device)
    (cache,) = batch.packed
    keys, values = batch.keys[0], batch.values[0]
    tokens = keys.shape[0] * keys.shape[1]
    q = scratch.values(device, torch.bfloat16, tokens, shape.query_heads, shape.head_size)
    k, v = keys.flatten(0, 1), values.flatten(0, 1)
    table = scratch.values(device, table_dtype, tokens, shape.head_size)
    weights = scratch.values(device, torch.bfloat16, 2, shape.head_size)
    slots = torch.arange(tokens, device=device)
    positions = slots.flip(0)

    expected = [x.to("cpu", copy=True) for x in (q, k)]
    on_cpu = _rotary(table.cpu(), weights.cpu(), has_norms)
    rotate_on_cpu(expected[0], expected[1], positions.cpu(), on_cpu)
    rope_and_write_kv_cache(cache, q, k, v, slots, positions, _rotary(table, weights, has_norms))
    for found, wanted in zip((q, k), expected, strict=True):
        self_check.require_close(what, found.cpu(), wanted)
    if not holds(cache, keys, values):
        raise self_check.failure(what, "the cache does not hold the rotated keys")


def of_fused_rope(
    model: nn.Module, shapes: Iterable[AttentionShape], table_dtype: torch.dtype
) -> Iterator[SelfTest]:
    blocks = [module for module in model.modules() if rope.is_listed(type(module))]
    for shape in shapes:
        for has_norms in sorted({hasattr(block, "q_norm") for block in blocks}):
            yield SelfTest(rope_and_write, (shape, has_norms, table_dtype))


def of(shapes: Iterable[AttentionShape]) -> Iterator[SelfTest]:
    """One for each kernel that such layers take."""
    for shape in shapes:
        longest = longest_decode_query(shape)
        for query_length in sorted({min(each, longest) for each in query_classes(shape)}):
            yield SelfTest(cache_and_attention, (shape._replace(max_query_length=query_length),))
