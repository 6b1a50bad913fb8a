"""Launchers of csrc/attention/{attention_schedule,paged_attention,attention_merge}.cu."""

import ctypes
import math
from collections.abc import Callable
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.errors import RouteError
from kernel_routes.formats.kv_cache import KVCache, PackedKVCache
from kernel_routes.kernels.attention import heuristics
from kernel_routes.kernels.attention.heuristics import AttentionBlock, AttentionOrder
from kernel_routes.kernels.formats.kv_cache import PagedCache, paged_cache
from kernel_routes.kernels.operands import address_of, pointers
from kernel_routes.tiles import HOPPER, Gpu, ceil_div

NO_WINDOW = 2**31 - 1
MAX_SCRATCH_BYTES = 32 << 20  # For one schedule's partial sums.
_SCHEDULE_THREADS = 512
_MAX_BLOCKS = 512
_MERGE_THREADS = 128
_MERGE_BLOCKS_PER_MULTIPROCESSOR = 4
# The sizes of csrc/attention/schedule.cuh's structs, in 32-bit words.
_COUNTER_WORDS = 4
_WORK_ITEM_WORDS = 12
_MERGE_ITEM_WORDS = 8
_REJECTED_SEQUENCES_WORD = 1


class BatchLimits(NamedTuple):
    kv_heads: int
    group: int  # The query heads of one KV head.
    head_size: int
    max_sequences: int
    max_query_length: int
    max_length: int
    window: int


class _Schedule(ctypes.Structure):
    _fields_ = pointers("counters", "first_items", "items", "merges")


class Output(ctypes.Structure):
    _fields_ = (
        *pointers("data", "sinks"),
        *((name, c_int) for name in ("has_fp32_sinks", "tokens", "query_heads", "group")),
    )


class _ScheduleArguments(ctypes.Structure):
    _fields_ = (
        ("schedule", _Schedule),
        *pointers("query_starts", "lengths"),
        *((name, c_int) for name in ("sequences", "kv_heads", "group", "unit_rows")),
        *((name, c_int) for name in ("max_query_length", "max_length", "window", "blocks")),
        ("partials_per_block", c_int),
    )


class _AttentionArguments(ctypes.Structure):
    _fields_ = (
        ("cache", PagedCache),
        *pointers("values", "pool"),
        ("schedule", _Schedule),
        ("output", Output),
        *pointers("partials", "queries"),
        ("query_token_stride", c_int64),
        ("query_head_stride", c_int64),
        ("block_table", c_void_p),
        ("table_stride", c_int64),
        *((name, c_int) for name in ("table_rows", "table_columns", "unit_rows")),
        *((name, c_int) for name in ("window", "window_rows")),
        ("scale", c_float),
        ("softcap", c_float),
    )


class _MergeArguments(ctypes.Structure):
    _fields_ = (
        ("schedule", _Schedule),
        ("output", Output),
        ("partials", c_void_p),
    )


def order_macros(order: AttentionOrder) -> dict[str, int]:
    return {
        "HEAD_SIZE": order.head_size,
        "STEP_TOKENS": order.step_tokens,
        "SHORTEST_SPAN": order.shortest_span,
        "SPAN_GROWTH_START": order.span_growth_start,
    }


def schedule_spec(order: AttentionOrder) -> KernelSpec:
    macros = order_macros(order) | {"THREADS": _SCHEDULE_THREADS, "MAX_BLOCKS": _MAX_BLOCKS}
    shared_bytes = 8 * (1 + _SCHEDULE_THREADS // 32 + _MAX_BLOCKS)
    return KernelSpec("attention_schedule", tuple(macros.items()), _SCHEDULE_THREADS, shared_bytes)


def merge_spec(order: AttentionOrder, unit_rows: int, *, fp16: bool = False) -> KernelSpec:
    macros = order_macros(order) | {"FP16": fp16, "UNIT_ROWS": unit_rows, "THREADS": _MERGE_THREADS}
    return KernelSpec("attention_merge", tuple(macros.items()), _MERGE_THREADS, 0)


def attention_spec(
    gpu: Gpu, block: AttentionBlock, page_size: int, *, packed: bool, fp16: bool = False
) -> KernelSpec:
    macros = order_macros(block.order) | {
        "PACKED": packed,
        "PAGE_SIZE": page_size,
        "FP16": fp16,
        "ROW_TILES": block.row_tiles,
        "SCORER_ROW_TILES": block.scorer_row_tiles,
        "SCORER_TEAMS": block.scorer_teams,
        "ACCUMULATORS": block.accumulators,
        "STAGES": block.stages,
        "THREADS": block.threads,
        "BULK_COPIES": packed and gpu.arch >= HOPPER,
    }
    shared_bytes = block.launch_shared_bytes(gpu, packed)
    return KernelSpec("paged_attention", tuple(macros.items()), block.threads, shared_bytes)


class DeviceSchedule:
    """A batch's work items and the scratch for partial sums, at addresses that never change."""

    def __init__(self, device: int, cache: KVCache, limits: BatchLimits) -> None:
        self._device = device
        self._limits = limits
        self._gpu = gpu = devices.gpu(device)
        if gpu.arch < heuristics.MIN_ATTENTION_ARCH:
            raise RouteError(f"Paged attention needs sm_80 or later, not sm_{gpu.arch}.")
        rows = limits.max_query_length * limits.group
        packed = isinstance(cache, PackedKVCache)
        block = heuristics.choose_attention_block(gpu, limits.head_size, rows, packed=packed)
        self._block = block
        self._unit_rows = min(rows, 8 * block.row_tiles)
        self._blocks = min(gpu.multiprocessors, _MAX_BLOCKS)

        units = limits.max_sequences * limits.kv_heads * ceil_div(rows, self._unit_rows)
        max_merges = min(units, self._blocks)
        spans = block.order.max_spans(limits.max_length, limits.max_query_length, limits.window)
        partial_shape = self._unit_rows, limits.head_size + 8
        fitting = MAX_SCRATCH_BYTES // (4 * math.prod(partial_shape) * self._blocks)
        self._partials_per_block = min(spans, fitting)
        partials = min(max_merges * spans, self._blocks * self._partials_per_block)
        like = cache.tensors[0]
        self._partials = like.new_empty((partials, *partial_shape), dtype=torch.float32)
        section_words = [
            _COUNTER_WORDS,
            _WORK_ITEM_WORDS * self._blocks,
            _WORK_ITEM_WORDS * (units + self._blocks),
            _MERGE_ITEM_WORDS * max_merges,
        ]
        self._words = like.new_zeros(sum(section_words), dtype=torch.int32)  # No work at first.
        self._addresses = [section.data_ptr() for section in self._words.split(section_words)]
        self._updates = like.new_zeros((), dtype=torch.int64)
        self.rejected_sequences = self._words[_REJECTED_SEQUENCES_WORD]

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + self._partials.nbytes

    def update(self, query_starts: Tensor, lengths: Tensor) -> None:
        limits = self._limits
        arguments = _ScheduleArguments(
            _Schedule(*self._addresses),
            query_starts.data_ptr(),
            lengths.data_ptr(),
            sequences=len(lengths),
            kv_heads=limits.kv_heads,
            group=limits.group,
            unit_rows=self._unit_rows,
            max_query_length=limits.max_query_length,
            max_length=limits.max_length,
            window=limits.window,
            blocks=self._blocks,
            partials_per_block=self._partials_per_block,
        )
        launch.load_kernel(schedule_spec(self._block.order), self._device).launch((1, 1), arguments)
        # Attention reads the schedule and the block table before it waits for its predecessor. An
        # ordinary launch starts only once all earlier writes are visible, which makes that safe.
        self._updates.add_(1)

    def prepare(
        self,
        q: Tensor,
        cache: KVCache,
        block_table: Tensor,
        sinks: Tensor | None,
        scale: float,
        softcap: float,
    ) -> Callable[..., None]:
        """The result takes the output and those four operands, which must have the same layouts."""
        tokens, query_heads, _ = q.shape
        has_fp32_sinks = sinks is not None and sinks.dtype == torch.float32
        output = Output(None, None, has_fp32_sinks, tokens, query_heads, self._limits.group)
        schedule = _Schedule(*self._addresses)
        arguments = _AttentionArguments(
            cache=paged_cache(cache.tensors[0]),
            schedule=schedule,
            output=output,
            partials=self._partials.data_ptr(),
            query_token_stride=q.stride(0),
            query_head_stride=q.stride(1),
            table_stride=block_table.stride(0),
            table_rows=len(block_table),
            table_columns=block_table.shape[1],
            unit_rows=self._unit_rows,
            window=self._limits.window,
            window_rows=min(self._limits.window * self._limits.group, NO_WINDOW),
            scale=scale,
            softcap=softcap,
        )
        packed = isinstance(cache, PackedKVCache)
        fp16 = q.dtype == torch.float16
        page_size = cache.tensors[0].shape[2]
        spec = attention_spec(self._gpu, self._block, page_size, packed=packed, fp16=fp16)
        output_fields = "output.data", "output.sinks"
        fields = (
            *output_fields,
            "queries",
            "block_table",
            "cache.data",
            "pool" if packed else "values",
        )
        attend = launch.prepare(spec, self._device, (self._blocks, 1), arguments, *fields)

        merge = launch.prepare(
            merge_spec(self._block.order, self._unit_rows, fp16=fp16),
            self._device,
            (_MERGE_BLOCKS_PER_MULTIPROCESSOR * self._gpu.multiprocessors, 1),
            _MergeArguments(schedule, output, self._partials.data_ptr()),
            *output_fields,
        )

        def fill(
            out: Tensor, q: Tensor, cache: KVCache, block_table: Tensor, sinks: Tensor | None
        ) -> None:
            if isinstance(cache, PackedKVCache):
                cache_addresses = cache.slots.data_ptr(), cache.pool.state.data_ptr()
            else:
                cache_addresses = cache.keys.data_ptr(), cache.values.data_ptr()
            output_addresses = out.data_ptr(), address_of(sinks)
            attend(*output_addresses, q.data_ptr(), block_table.data_ptr(), *cache_addresses)
            merge(*output_addresses)

        return fill
