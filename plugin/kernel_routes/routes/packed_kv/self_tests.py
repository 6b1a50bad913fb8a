"""The self-check of packed-kv."""

from collections.abc import Iterable, Iterator

import torch

from kernel_routes.autotune import self_check
from kernel_routes.autotune.self_check import SelfTest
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

    source, destination = torch.arange(2, device=device).split(1)
    copy_kv_pages(cache, source, destination)
    zero_kv_pages(cache, source)
    for plain in (keys, values):
        plain[1] = plain[0]
        plain[0] = 0
    if not holds(cache, keys, values):
        raise self_check.failure(what, "a page that was copied or zeroed has other bits")


def of(shapes: Iterable[AttentionShape]) -> Iterator[SelfTest]:
    return (SelfTest(cache_and_attention, (shape,)) for shape in shapes)
