"""The self-check of packed-kv."""

from collections.abc import Iterable, Iterator

import torch

from kernel_routes.autotune import self_check
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.formats.kv_cache import has_overflowed
from kernel_routes.layers.attention.paged import query_classes
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.ops.kv_cache import copy_kv_pages, zero_kv_pages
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


def of(shapes: Iterable[AttentionShape]) -> Iterator[SelfTest]:
    """One for each kernel that such layers take."""
    for shape in shapes:
        for query_length in query_classes(shape):
            yield SelfTest(cache_and_attention, (shape._replace(max_query_length=query_length),))
