"""Attention on a paged KV cache, as both engines' backends run it.

Once a step, a `Planner` sends each sequence to the decode kernel or to prefill.py. Each
`PagedLayer` then writes its keys and values, and follows that plan.
"""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kernel_routes.formats.kv_cache import (
    KVCache,
    PackedKVCache,
    PlainKVCache,
    slot_bytes,
)
from kernel_routes.formats.kv_entries import entry_bytes
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.layers.attention import prefill
from kernel_routes.layers.attention.batch import Batch
from kernel_routes.layers.attention.prefill import DenseKernel, Piece, Softmax
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.layers.fusion.rope import FusedRope
from kernel_routes.ops.kv_cache import copy_kv_pages, unpack_kv_cache, write_kv_cache
from kernel_routes.ops.paged_attention import AttentionSchedule, paged_attention
from kernel_routes.ops.prefill_attention import prefill_attention
from kernel_routes.tiles import ceil_div

POOL_ENTRIES_ON_DEVICE = 1 << 16
# Up to this many rows of queries to a KV head, reading the cache in place beats unpacking it.
_MOST_DECODE_ROWS = 64
# The host sets the pace of a step this short, so it is read in place too, in fewer launches.
_SHORT_STEP_TOKENS = 128
_SHORT_STEP_MULTIPLICATIONS = 3 * 10**9  # For one layer's scores. An H100 takes about 95 µs.

_Item = TypeVar("_Item")


class DecodeRun(NamedTuple):
    """Consecutive sequences that one launch of the decode kernel takes."""

    schedule: AttentionSchedule
    query_starts: Tensor
    lengths: Tensor
    block_table: Tensor


@dataclass(frozen=True)
class Step:
    decode_runs: list[DecodeRun]
    pieces: list[Piece]


def _runs_of(items: list[_Item]) -> Iterator[tuple[_Item, int, int]]:
    """Each run of equal items, with its first index and its end."""
    end = 0
    for item, run in itertools.groupby(items):
        first = end
        end += len(list(run))
        yield item, first, end


def query_classes(shape: AttentionShape) -> list[int]:
    """The most query tokens of each schedule. A kernel for more of them is slower on few."""
    return sorted({1, shape.max_query_length, max(shape.max_query_length, _SHORT_STEP_TOKENS)})


def longest_decode_query(shape: AttentionShape) -> int:
    """In a step that is not short. It takes the same kernel as any longer query."""
    group = shape.query_heads // shape.kv_heads
    return max(shape.max_query_length, ceil_div(_MOST_DECODE_ROWS, group))


def schedules_for(
    shape: AttentionShape, example: KVCache, max_sequences: int, max_length: int
) -> list[AttentionSchedule]:
    schedules = []
    for query_length in query_classes(shape):
        # Only decode needs room for every sequence, and longer queries take far more of it.
        is_decode = query_length <= shape.max_query_length
        schedule = AttentionSchedule(
            example,
            query_heads=shape.query_heads,
            max_sequences=max_sequences if is_decode else min(max_sequences, _SHORT_STEP_TOKENS),
            max_length=max_length,
            max_query_length=query_length,
            window=shape.window,
        )
        schedules.append(schedule)
    return schedules


class Planner:
    """Plans the steps of all layers of one shape. Each plan replaces the one before it."""

    def __init__(self, attention: "PagedAttention", shape: AttentionShape) -> None:
        self._attention = attention
        self._shape = shape
        example = attention.one_page(shape)
        self.schedules = schedules_for(
            shape, example, attention.max_sequences, attention.max_length
        )

    def is_decode(self, max_query_length: int) -> bool:
        """Such a batch is planned with nothing from the host, so a graph can replay it."""
        return max_query_length <= self._shape.max_query_length

    def plan(self, batch: Batch) -> Step:
        """Call it once the block table is written. A graph may capture it for a decode batch."""
        if self.is_decode(batch.max_query_length):
            schedule = self._schedule_for(batch.max_query_length)
            run = DecodeRun(schedule, batch.query_starts, batch.lengths, batch.block_table)
            step = Step([run], [])
        else:
            step = self._plan_mixed(batch)
        for run in step.decode_runs:
            run.schedule.update(run.query_starts, run.lengths)
        return step

    def _schedule_for(self, query_length: int) -> AttentionSchedule:
        return next(each for each in self.schedules if query_length <= each.limits.max_query_length)

    def _is_short(self, batch: Batch) -> bool:
        if batch.host_query_starts[-1] > self._attention.short_step_tokens:
            return False
        scores = sum(batch.query_length(i) * length for i, length in enumerate(batch.host_lengths))
        multiplications = scores * self._shape.query_heads * self._shape.head_size
        return multiplications <= _SHORT_STEP_MULTIPLICATIONS

    def _plan_mixed(self, batch: Batch) -> Step:
        """A schedule holds its longest run of sequences. Others are left to the dense kernel."""
        sequences = len(batch.host_lengths)
        while sequences and batch.query_length(sequences - 1) == 0:  # Padding.
            sequences -= 1
        longest = _SHORT_STEP_TOKENS if self._is_short(batch) else longest_decode_query(self._shape)
        query_lengths = map(batch.query_length, range(sequences))
        wanted = [self._schedule_for(each) if each <= longest else None for each in query_lengths]
        runs: dict[AttentionSchedule, DecodeRun] = {}
        is_dense = [True] * sequences
        longest_first = sorted(_runs_of(wanted), key=lambda run: run[1] - run[2])
        for schedule, first, end in longest_first:
            if schedule and schedule not in runs and end - first <= schedule.limits.max_sequences:
                query_starts = batch.query_starts[first : end + 1]
                lengths = batch.lengths[first:end]
                block_table = batch.block_table[first:end]
                runs[schedule] = DecodeRun(schedule, query_starts, lengths, block_table)
                is_dense[first:end] = [False] * (end - first)
        scratch = self._attention.scratch
        pieces: list[Piece] = []
        for is_dense_run, first, end in _runs_of(is_dense):
            if is_dense_run:
                pieces += prefill.cut_into_pieces(batch, range(first, end), self._shape, scratch)
        return Step(list(runs.values()), pieces)


@dataclass(eq=False)
class PagedLayer:
    """Queries, keys, values and results are [tokens, heads, head size]."""

    attention: "PagedAttention"
    shape: AttentionShape
    softmax: Softmax
    dense_kernel: DenseKernel
    find_cache: Callable[[], KVCache | None]  # None until the engine has allocated it.
    planner: Planner
    rope: FusedRope | None = None  # Set if the layer's block leaves its norms and RoPE to it.
    calls: int = 0

    def _reserve_overflow(self, cache: KVCache, slot_mapping: Tensor) -> None:
        if not isinstance(cache, PackedKVCache) or self.attention.is_replaying:
            return
        if not (slot_mapping.is_cuda and torch.cuda.is_current_stream_capturing()):
            cache.pool.reserve(slot_mapping.shape[0] * self.shape.kv_heads)

    def write(
        self,
        cache: KVCache,
        keys: Tensor,
        values: Tensor,
        slot_mapping: Tensor,
        padding_slot: int = -1,
    ) -> None:
        """A graph that captures this must be replayed within `PagedAttention.replaying`."""
        self._reserve_overflow(cache, slot_mapping)
        write_kv_cache(cache, keys, values, slot_mapping, padding_slot)

    def rotate_and_write(
        self,
        cache: KVCache,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        slot_mapping: Tensor,
        positions: Tensor,
        padding_slot: int = -1,
    ) -> None:
        """`write`, for q and keys that have yet to be normalized and rotated, in place."""
        assert self.rope is not None
        tokens = slot_mapping.shape[0]
        if tokens != q.shape[0]:  # A graph may pad some operands and not others.
            q = q[:tokens]
        if tokens != positions.shape[0]:
            positions = positions[:tokens]
        self._reserve_overflow(cache, slot_mapping)
        self.rope.run(cache, q, keys, values, slot_mapping, positions, padding_slot)

    def copy_pages(self, sources: Tensor, destinations: Tensor) -> None:
        """Of a packed cache, so that each copy has its own overflow."""
        cache = self.find_cache()
        assert isinstance(cache, PackedKVCache)
        _, kv_heads, page_size, _ = cache.slots.shape
        cache.pool.reserve(len(destinations) * kv_heads * page_size)
        copy_kv_pages(cache, sources, destinations)

    def attend(
        self,
        cache: KVCache,
        step: Step,
        q: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        out: Tensor,
    ) -> None:
        """Call it after `write`. A layer that reads another's cache gives no keys and values."""
        self.calls += 1
        scale, _, softcap, sinks = self.softmax
        for run in step.decode_runs:
            paged_attention(
                q,
                cache,
                run.block_table,
                run.schedule,
                scale=scale,
                softcap=softcap,
                sinks=sinks,
                out=out,
            )
        for piece in step.pieces:
            tokens = piece.tokens
            if piece.has_prefix or keys is None or values is None:
                scratch = self.attention.scratch
                prefill.attend_from_cache(
                    self.dense_kernel, q[tokens], cache, out[tokens], piece, self.softmax, scratch
                )
            else:
                operands = q[tokens], keys[tokens], values[tokens], out[tokens]
                self.dense_kernel(*operands, piece, self.softmax)


class PagedAttention:
    """A worker's attention layers, and all the memory that they need beside the cache.

    Add every layer before the engine sizes its cache.
    """

    def __init__(
        self,
        device: torch.device,
        max_sequences: int,
        max_length: int,
        *,
        is_packed: bool,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.dtype = dtype
        self.max_sequences = max_sequences
        self.max_length = max_length
        self.is_packed = is_packed
        self.was_profiled = False  # Whether a pass with no cache has reached it.
        self.is_replaying = False
        self.short_step_tokens = _SHORT_STEP_TOKENS if device.type == "cuda" else 0
        self.layers: dict[str, PagedLayer] = {}
        self.pools: dict[int, OverflowPool] = {}  # By head size.
        self.scratch = torch.empty((2, 0), dtype=dtype, device=device)  # Keys, values.
        self._slots_per_token: Counter[int] = Counter()
        self._planners: dict[tuple[AttentionShape, bool], Planner] = {}

    def add_layer(
        self,
        name: str,
        shape: AttentionShape,
        softmax: Softmax,
        dense_kernel: DenseKernel,
        find_cache: Callable[[], KVCache | None],
        *,
        is_draft: bool = False,
    ) -> PagedLayer:
        """A draft has planners of its own, since its steps are not the target's."""
        device = self.scratch.device
        if self.is_packed and shape.head_size not in self.pools:
            pool = OverflowPool(shape.head_size, POOL_ENTRIES_ON_DEVICE, device)
            self.pools[shape.head_size] = pool
        values = prefill.scratch_values(shape, self.max_sequences, self.max_length)
        if values > self.scratch.shape[1]:
            # FlashAttention loads whole tiles past a sequence's end, and zero times NaN is NaN.
            self.scratch = self.scratch.new_zeros((2, values))
        owner = weakref.proxy(self)  # With a cycle, pinned memory would wait for the collector.
        is_new_shape = (shape, is_draft) not in self._planners
        if is_new_shape:
            self._planners[shape, is_draft] = Planner(owner, shape)
        planner = self._planners[shape, is_draft]
        layer = PagedLayer(owner, shape, softmax, dense_kernel, find_cache, planner)
        self.layers[name] = layer
        self._slots_per_token[shape.head_size] += shape.kv_heads
        if is_new_shape and device.type == "cuda":
            self._preload(layer)
        return layer

    def has_only_been_profiled(self) -> bool:
        return self.was_profiled and not any(layer.calls for layer in self.layers.values())

    def one_page(self, shape: AttentionShape) -> KVCache:
        """A cache of zeros in this format."""
        page = 1, shape.kv_heads, shape.page_size
        if self.is_packed:
            slots = self.scratch.new_zeros((*page, slot_bytes(shape.head_size)), dtype=torch.uint8)
            return PackedKVCache(slots, self.pools[shape.head_size])
        return PlainKVCache(*self.scratch.new_zeros((2, *page, shape.head_size)))

    def _preload(self, layer: PagedLayer) -> None:
        """Runs each kernel once, so that no request and no graph capture waits for the compiler."""
        shape = layer.shape
        cache = self.one_page(shape)
        q = self.scratch.new_zeros((1, shape.query_heads, shape.head_size))
        keys, values = self.scratch.new_zeros((2, 1, shape.kv_heads, shape.head_size))
        starts = q.new_tensor([0, 1], dtype=torch.int32)
        lengths = starts[1:]
        block_table = starts.new_zeros((1, self.max_length))
        layer.write(cache, keys, values, starts[:1].long())
        unpack_kv_cache(cache, block_table, lengths, starts, keys, values)
        if layer.dense_kernel is prefill.in_decode_order:
            prefill_attention(q, keys, values, starts, starts, softcap=layer.softmax.softcap)
        for schedule in layer.planner.schedules:
            schedule.update(starts, lengths)
            paged_attention(q, cache, block_table, schedule)

    def preallocate_overflow(self, step_tokens: int) -> None:
        """Call it once every layer is added, with the most tokens that a step can have."""
        for head_size, pool in self.pools.items():
            pool.preallocate(step_tokens * self._slots_per_token[head_size])

    @contextlib.contextmanager
    def replaying(self, tokens: int) -> Iterator[None]:
        """Reserves overflow for a graph that writes this many tokens in every layer.

        A layer that writes in a break of that graph then reserves nothing: the pool would take the
        later layers' writes for done.
        """
        for head_size, pool in self.pools.items():
            pool.reserve(tokens * self._slots_per_token[head_size])
        self.is_replaying = True
        try:
            yield
        finally:
            self.is_replaying = False

    @property
    def nbytes(self) -> int:
        """On the device."""
        schedules = (each for planner in self._planners.values() for each in planner.schedules)
        pools = (POOL_ENTRIES_ON_DEVICE * entry_bytes(head_size) for head_size in self.pools)
        return self.scratch.nbytes + sum(each.backend.nbytes for each in schedules) + sum(pools)
