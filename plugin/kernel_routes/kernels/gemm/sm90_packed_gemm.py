"""csrc/gemm/sm90_packed_gemm.cu, for large batches on packed weights."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_char
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch, tensor_map
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.tensor_map import TensorMap
from kernel_routes.formats.packed import TILE_BYTES, PackedWeight
from kernel_routes.formats.stored import HEADER_BYTES, StoredWeight
from kernel_routes.formats.tiling import LANES, tile_counts
from kernel_routes.kernels import operands
from kernel_routes.kernels.formats.unpack import SLOT_BYTES
from kernel_routes.kernels.gemm.plain_gemm import Gemm
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.tiles import MAX_DECODE_TOKENS, SEGMENTS, TILE_COLUMNS, TILE_ROWS, Gpu, ceil_div

# Microseconds on an H100: for a stage, by a block's tokens and row tiles, and to join splits.
_STAGE_TIMES = {(64, 8): 0.38, (64, 12): 0.43, (128, 8): 0.41, (128, 12): 0.53}
_STAGE_TIMES |= {(160, 8): 0.46, (192, 8): 0.5, (256, 8): 0.62}
# These spread a narrow weight over more multiprocessors, where one block takes the whole batch.
_NARROW_STAGE_TIMES = {(64, 4): 0.28, (128, 4): 0.31}
_DECODE_STAGE_TIMES = {(MAX_DECODE_TOKENS, 8): 0.32, (MAX_DECODE_TOKENS, 12): 0.38}
_STAGE_TIMES |= _NARROW_STAGE_TIMES
_JOIN_TIME, _TOKENS_SEGMENT_TIME = 1.0, 0.0033  # The latter, by token, to begin another segment.
_WEIGHT_BYTES_A_MICROSECOND = 2.9e6  # For the whole GPU.
_SUM_BYTES_A_MICROSECOND = 15e3  # From one block to the others of its cluster.
# A cluster stays within one GPC. On an H100, clusters of four reach 120 of the 132 multiprocessors.
_REACH_OF_FOUR = 0.91
_TREE_BLOCKS = (64, 8), (128, 8), *_NARROW_STAGE_TIMES  # Those with room for the tree's four sums.


class Arguments(ctypes.Structure):
    _fields_ = (
        ("x", TensorMap),
        ("tiles", TensorMap),
        ("weight", operands.StoredMatrix),
        ("gemm", Gemm),
        *operands.pointers("bias", "out"),
        ("padding", c_char * 48),
    )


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
        return [Schedule(*b, n, segments) for b in _TREE_BLOCKS for n in (1, 2, 4) if n <= segments]
    return [Schedule(*block, n, n) for block in _STAGE_TIMES for n in (1, 2, 4)]


def decode_schedules(segments: int | None) -> list[Schedule]:
    """They keep the order of summation that decode always has."""
    return [Schedule(*block, 1, segments or SEGMENTS) for block in _DECODE_STAGE_TIMES]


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
        stage = max(
            (_STAGE_TIMES | _DECODE_STAGE_TIMES)[schedule.tokens, schedule.row_tiles], reading
        )
        stages = ceil_div(columns, splits * TILE_COLUMNS)
        sent = 4 * schedule.tokens * schedule.row_tiles * TILE_ROWS * (1 - 1 / splits)
        joining = _JOIN_TIME + sent / _SUM_BYTES_A_MICROSECOND if sent else 0
        joining += (schedule.segments // splits - 1) * schedule.tokens * _TOKENS_SEGMENT_TIME
        return ceil_div(work, at_once) * (stages * stage + joining)

    if tokens <= MAX_DECODE_TOKENS:
        return min(decode_schedules(segments), key=microseconds)
    fit = (s for s in schedules(segments) if s[:2] not in _NARROW_STAGE_TIMES or tokens <= s.tokens)
    return min(fit, key=microseconds)


def kernel_spec(
    schedule: Schedule, dtype: torch.dtype, *, fp32: bool, activation: Activation | None = None
) -> KernelSpec:
    segments, sums = schedule.segments // schedule.splits, schedule.tokens // 2
    # A warp's: for a level of a tree that the registers cannot hold, or for half of its outputs.
    scratch = LANES * sums * (4 if sums > 32 and segments > 2 else activation is not None)
    stage_bytes = 2 * schedule.tokens * TILE_COLUMNS + schedule.row_tiles * SLOT_BYTES
    stages = min(8, ((225 << 10) - schedule.row_tiles * scratch) // stage_bytes)
    macros = operands.reader_of(PackedWeight)[0] | {
        "FP16": dtype == torch.float16,
        "OUT_FP32": fp32,
        "ACTIVATES": activation is not None,
        "GELU_TANH": activation is Activation.GELU_TANH,
        "TOKENS": schedule.tokens,
        "ROW_TILES": schedule.row_tiles,
        "SPLITS": schedule.splits,
        "SEGMENTS": segments,
        "STAGES": stages,
        "SCRATCH_BYTES": scratch,
    }
    threads = (4 + schedule.row_tiles) * LANES
    shared_bytes = stages * stage_bytes + 1024 + schedule.row_tiles * scratch
    return KernelSpec(
        "sm90_packed_gemm", tuple(macros.items()), threads, shared_bytes, arch_specific=True
    )


def prepare(
    device: int,
    x: Tensor,
    weight: StoredWeight,
    out: Tensor,
    schedule: Schedule,
    activation: Activation | None = None,
) -> Callable[[Tensor, StoredWeight, Tensor | None, Tensor], None]:
    """x's rows start on 16-byte boundaries, and the weight has a multiple of 4 rows.

    An activation needs a schedule with no splits, and a gate of whole row tiles.
    """
    given, x, (rows, columns) = x, operands.dense_rows(x), weight.shape
    is_dense, halves = x is given, 2 if activation else 1
    row_tiles, column_tiles = tile_counts(rows, columns)
    tiles = torch.empty(row_tiles, column_tiles * TILE_BYTES // 8, dtype=torch.int64, device="meta")
    segment_depth = ceil_div(columns, schedule.segments * TILE_COLUMNS) * TILE_COLUMNS
    arguments = Arguments(
        weight=operands.stored_matrix(weight),
        gemm=Gemm(len(x), rows // halves, columns, segment_depth, schedule.splits),
    )
    blocks = schedule.work(len(x), rows)
    if schedule.splits == 1:  # Only then can a block go on to another tile.
        blocks = min(blocks, devices.gpu(device).multiprocessors)
    spec = kernel_spec(schedule, x.dtype, fp32=out.dtype == torch.float32, activation=activation)
    maps = {
        "x": tensor_map.encoder(device, x, schedule.tokens),
        "tiles": tensor_map.encoder(device, tiles, schedule.row_tiles // halves, TILE_BYTES),
    }
    fields = "weight.header", "weight.bytes", "bias", "out"
    run = launch.prepare(spec, device, (blocks, 1), arguments, *fields, **maps)

    def fill(x: Tensor, weight: StoredWeight, bias: Tensor | None, out: Tensor) -> None:
        x = x if is_dense else operands.dense_rows(x)
        start, added = weight.data.data_ptr(), operands.address_of(bias)
        run(start, weight.nbytes, added, out.data_ptr(), x.data_ptr(), start + HEADER_BYTES)

    return fill
