"""A seeded batch on a plain and a packed cache, for the route's checks and timings."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from kernel_routes.autotune import scratch, timer
from kernel_routes.autotune.stock_attention import Attend, DecodeStep
from kernel_routes.formats.kv_cache import (
    KVCache,
    PackedKVCache,
    PlainKVCache,
    slot_bytes,
)
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.ops.kv_cache import unpack_kv_cache, write_kv_cache
from kernel_routes.ops.paged_attention import AttentionSchedule, paged_attention
from kernel_routes.tiles import ceil_div

_OVERFLOW_PERIOD = 7  # Tokens.
_FEW_ENTRIES = 16
_SPARE_ENTRIES = 1024  # Gaussian values all but never overflow.


def packed_copy(keys: Tensor, values: Tensor, pool: OverflowPool) -> PackedKVCache:
    """From two [pages, page size, KV heads, head size]."""
    pages, page_size, kv_heads, head_size = keys.shape
    slots = keys.new_zeros((pages, kv_heads, page_size, slot_bytes(head_size)), dtype=torch.uint8)
    cache = PackedKVCache(slots, pool)
    every_slot = torch.arange(pages * page_size, device=keys.device)
    write_kv_cache(cache, keys.flatten(0, 1), values.flatten(0, 1), every_slot)
    return cache


def holds(cache: PackedKVCache, keys: Tensor, values: Tensor) -> bool:
    """Whether the cache unpacks to the bits of two [pages, page size, KV heads, head size]."""
    written = torch.stack((keys, values)).flatten(1, 2)
    found = torch.zeros_like(written)
    pages = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    starts = pages.new_tensor([0, found.shape[1]])
    unpack_kv_cache(cache, pages[None], starts[1:], starts, found[0], found[1])
    return torch.equal(found.view(torch.int16), written.view(torch.int16))


def _pool_mostly_on_the_host(head_size: int, entries: int, device: torch.device) -> OverflowPool:
    """So that kernels are tried on both its parts, unless the host's is bounded too tightly."""
    pool = OverflowPool(head_size, _FEW_ENTRIES, device)
    pool.reserve(entries)
    return OverflowPool(head_size, entries, device) if pool.shortages else pool


class ScratchBatch:
    """Sequences on shuffled pages, in one or more layers. With `overflows`, many tokens do."""

    def __init__(
        self,
        shape: AttentionShape,
        lengths: Sequence[int],
        device: torch.device,
        *,
        layers: int = 1,
        overflows: bool = False,
    ) -> None:
        self.shape = shape
        self.lengths = list(lengths)
        self.query_lengths = [min(length, shape.max_query_length) for length in lengths]
        q_shape = sum(self.query_lengths), shape.query_heads, shape.head_size
        self.q = scratch.values(device, torch.bfloat16, *q_shape)

        columns = ceil_div(max(lengths), shape.page_size)
        pages = len(lengths) * columns
        generator = torch.Generator(device).manual_seed(0)
        order = torch.randperm(pages, generator=generator, dtype=torch.int32, device=device)
        self.block_table = order.view(-1, columns)

        cache_shape = layers, pages, shape.page_size, shape.kv_heads, shape.head_size
        both = scratch.values(device, torch.bfloat16, 2, *cache_shape)
        if overflows:
            tokens = both.flatten(2, 3)
            tokens[..., 1::3, :, 3] *= 2**-30  # An escape that stays in its slot.
            tokens[..., ::_OVERFLOW_PERIOD, :, ::5] *= 2**-20
            slots = layers * pages * shape.page_size * shape.kv_heads
            self.pool = _pool_mostly_on_the_host(shape.head_size, slots, device)
        else:
            self.pool = OverflowPool(shape.head_size, _SPARE_ENTRIES, device)
        self.keys, self.values = both
        self.packed = [packed_copy(keys, values, self.pool) for keys, values in both.unbind(1)]

    def plain(self) -> PlainKVCache:
        return PlainKVCache(self.keys[0].transpose(1, 2), self.values[0].transpose(1, 2))

    def attention(self, caches: Sequence[KVCache], first_sequence: int = 0) -> Attend:
        """A call that takes the number of the cache to read."""
        lengths = self.lengths[first_sequence:]
        starts = list(itertools.accumulate(self.query_lengths[first_sequence:], initial=0))
        q = self.q[-starts[-1] :]
        block_table = self.block_table[first_sequence:]
        schedule = AttentionSchedule(
            caches[0],
            query_heads=self.shape.query_heads,
            max_sequences=len(lengths),
            max_length=max(lengths),
            max_query_length=self.shape.max_query_length,
            window=self.shape.window,
        )
        schedule.update(block_table.new_tensor(starts), block_table.new_tensor(lengths))
        return lambda i: paged_attention(q, caches[i], block_table, schedule)

    def exact(self) -> Tensor:
        """Attention on the first layer, in float64.

        It is computed on the CPU, since the GEMMs of vLLM's invariant mode have no float64.
        """
        shape = self.shape
        results = []
        queries = self.q.cpu().double().unflatten(1, (shape.kv_heads, -1)).split(self.query_lengths)
        for q, pages, length in zip(queries, self.block_table, self.lengths, strict=True):
            keys = self.keys[0, pages].flatten(0, 1)[:length].cpu().double()
            values = self.values[0, pages].flatten(0, 1)[:length].cpu().double()
            scores = torch.einsum("qhgd,khd->hgqk", q, keys) * shape.head_size**-0.5
            positions = torch.arange(length, device=q.device)
            distances = positions[-len(q) :, None] - positions
            is_hidden = (distances < 0) | (distances >= (shape.window or length))
            weights = scores.masked_fill(is_hidden, -torch.inf).softmax(3)
            results.append(torch.einsum("hgqk,khd->qhgd", weights, values))
        return torch.cat(results).flatten(1, 2).to(self.q.device)


def for_timing(
    shape: AttentionShape, requests: int, length: int, device: torch.device
) -> tuple[DecodeStep, Attend]:
    """A step for the stock kernels, and ours on it. No call finds its layer still in L2."""
    layers = 1
    if device.type == "cuda":
        layer_bytes = requests * length * shape.kv_heads * slot_bytes(shape.head_size)
        layers = timer.copies_past_l2(layer_bytes)
    batch = ScratchBatch(shape, [length] * requests, device, layers=layers)
    step = DecodeStep(batch.q, batch.keys, batch.values, batch.block_table, length)
    return step, batch.attention(batch.packed)
