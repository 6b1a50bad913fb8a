"""Arguments and launch of csrc/gemm_packed.cu and csrc/unpack.cu, for large batches."""

import ctypes
import functools
from ctypes import c_char, c_int, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.device import gpu
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.cuda.tensor_map import TensorMap, tensor_map
from kernel_routes.formats.packed import TILE_BYTES, PackedWeight, layout_of
from kernel_routes.formats.stored import HEADER_BYTES
from kernel_routes.formats.tiling import LANES, tile_counts
from kernel_routes.ops.gemm_cuda import Product
from kernel_routes.ops.linear_cuda import StoredMatrix, stored_matrix
from kernel_routes.ops.projection import PreparedLaunch, Projection
from kernel_routes.tiles import TILE_COLUMNS, TILE_ROWS, Gpu, ceil_div

_SLOT_BYTES = 2048  # A tile with every patch, or unpacked.
_UNPACK_WARPS, _UNPACK_TILES = 4, 2

# Microseconds on an H100: for a stage, by a block's tokens and row tiles, and to join splits.
_STAGE_TIMES = {(64, 8): 0.36, (64, 12): 0.42, (128, 8): 0.41, (128, 12): 0.54, (256, 8): 0.62}
TOKEN_STEP = min(tokens for tokens, _ in _STAGE_TIMES)  # Within a step, the choice is the same.
_JOIN_TIME = 1.0
_WEIGHT_BYTES_A_MICROSECOND = 2.9e6  # For the whole GPU.
_SUM_BYTES_A_MICROSECOND = 15e3  # From one block to the others of its cluster.
# A cluster stays within one GPC. On an H100, clusters of four reach 120 of the 132 multiprocessors.
_REACH_OF_FOUR = 0.91
_TREE_BLOCK = (64, 8)  # The largest whose registers hold the tree's four sums.


class GemmArguments(ctypes.Structure):
    _fields_ = (
        ("x", TensorMap),
        ("tiles", TensorMap),
        ("weight", StoredMatrix),
        ("product", Product),
        ("bias", c_void_p),
        ("out", c_void_p),
        ("padding", c_char * 40),
    )


class UnpackArguments(ctypes.Structure):
    _fields_ = (("weight", StoredMatrix), ("out", c_void_p), ("first_row_tile", c_int))


class Schedule(NamedTuple):
    tokens: int  # Of a block.
    row_tiles: int
    splits: int  # The blocks of a cluster.
    segments: int  # Over all splits. This alone changes bits.

    def work(self, tokens: int, rows: int) -> int:
        row_blocks = ceil_div(rows, self.row_tiles * TILE_ROWS)
        return ceil_div(tokens, self.tokens) * row_blocks * self.splits


def schedules(segments: int | None) -> list[Schedule]:
    """For that order of summation, or with None for any."""
    if segments is not None:
        return [Schedule(*_TREE_BLOCK, n, segments) for n in (1, 2, 4) if n <= segments]
    return [Schedule(*block, n, n) for block in _STAGE_TIMES for n in (1, 2, 4)]


@functools.lru_cache(maxsize=1 << 14)
def choose_schedule(
    device: Gpu, tokens: int, rows: int, columns: int, segments: int | None
) -> Schedule:
    def microseconds(schedule: Schedule) -> float:
        work, splits = schedule.work(tokens, rows), schedule.splits
        at_once = int(device.multiprocessors * (_REACH_OF_FOUR if splits == 4 else 1))
        # Blocks that run together and differ only in their tokens share the weight through L2.
        readers = min(work, at_once) / ceil_div(tokens, schedule.tokens)
        reading = readers * schedule.row_tiles * TILE_BYTES / _WEIGHT_BYTES_A_MICROSECOND
        stage = max(_STAGE_TIMES[schedule.tokens, schedule.row_tiles], reading)
        stages = ceil_div(columns, splits * TILE_COLUMNS)
        sent = 4 * schedule.tokens * schedule.row_tiles * TILE_ROWS * (1 - 1 / splits)
        joining = _JOIN_TIME + sent / _SUM_BYTES_A_MICROSECOND if sent else 0
        return ceil_div(work, at_once) * (stages * stage + joining)

    return min(schedules(segments), key=microseconds)


def chosen_schedules(
    device: Gpu, most_tokens: int, rows: int, columns: int, segments: int | None
) -> set[Schedule]:
    """All that batches of up to that size take."""
    counts = range(TOKEN_STEP, most_tokens + TOKEN_STEP, TOKEN_STEP)
    return {choose_schedule(device, tokens, rows, columns, segments) for tokens in counts}


@functools.cache
def gemm_spec(schedule: Schedule, dtype: torch.dtype, *, fp32: bool) -> KernelSpec:
    segments = schedule.segments // schedule.splits
    stage_bytes = 2 * schedule.tokens * TILE_COLUMNS + schedule.row_tiles * _SLOT_BYTES
    stages = min(8, (225 << 10) // stage_bytes)
    macros = {
        "FP16": dtype == torch.float16,
        "OUT_FP32": fp32,
        "TOKENS": schedule.tokens,
        "ROW_TILES": schedule.row_tiles,
        "SPLITS": schedule.splits,
        "SEGMENTS": segments,
        "STAGES": stages,
    }
    threads, shared_bytes = (4 + schedule.row_tiles) * LANES, stages * stage_bytes + 1024
    return KernelSpec(
        "gemm_packed", tuple(macros.items()), threads, shared_bytes, arch_specific=True
    )


def prepare_gemm(x: Tensor, planned: Projection, schedule: Schedule) -> PreparedLaunch:
    """x's rows start on 16-byte boundaries, and the weight has a multiple of 4 rows.

    It serves any batch that fills as many blocks.
    """
    weight = planned.weight
    assert isinstance(weight, PackedWeight)
    (rows, columns), device = weight.shape, x.get_device()
    tiles = weight.data[HEADER_BYTES : layout_of(rows, columns).index_start].view(torch.int64)
    segment_depth = ceil_div(columns, schedule.segments * TILE_COLUMNS) * TILE_COLUMNS
    template = GemmArguments(
        tiles=tensor_map(tiles.view(ceil_div(rows, TILE_ROWS), -1), schedule.row_tiles, TILE_BYTES),
        weight=stored_matrix(weight),
        product=Product(len(x), rows, columns, segment_depth, schedule.splits),
    )
    blocks = schedule.work(len(x), rows)
    if schedule.splits == 1:  # Only then can a block go on to another tile.
        blocks = min(blocks, gpu(device).multiprocessors)
    spec = gemm_spec(schedule, x.dtype, fp32=planned.out.dtype == torch.float32)
    kernel = load_kernel(spec, device)

    def launch_on(x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        arguments = GemmArguments.from_buffer_copy(template)
        arguments.x, arguments.product.rows = tensor_map(x, schedule.tokens), x.shape[0]
        arguments.bias, arguments.out = None if bias is None else bias.data_ptr(), out.data_ptr()
        kernel.launch((blocks, 1), arguments)

    return launch_on


@functools.cache
def unpack_spec(dtype: torch.dtype) -> KernelSpec:
    macros = {"FP16": dtype == torch.float16, "WARPS": _UNPACK_WARPS, "TILES": _UNPACK_TILES}
    shared_bytes = _UNPACK_WARPS * _UNPACK_TILES * _SLOT_BYTES
    return KernelSpec("unpack", tuple(macros.items()), _UNPACK_WARPS * LANES, shared_bytes)


def unpack_rows(weight: PackedWeight, begin: int, end: int) -> Tensor:
    """`begin` is a multiple of 16. It needs no host sync, so a graph can capture it."""
    row_tiles, column_tiles = tile_counts(end - begin, weight.shape[1])
    shape = row_tiles * TILE_ROWS, column_tiles * TILE_COLUMNS
    out = weight.data.new_empty(shape, dtype=weight.dtype)
    arguments = UnpackArguments(stored_matrix(weight), out.data_ptr(), begin // TILE_ROWS)
    grid = row_tiles, ceil_div(column_tiles, _UNPACK_WARPS * _UNPACK_TILES)
    load_kernel(unpack_spec(weight.dtype), out.get_device()).launch(grid, arguments)
    return out[: end - begin, : weight.shape[1]]
