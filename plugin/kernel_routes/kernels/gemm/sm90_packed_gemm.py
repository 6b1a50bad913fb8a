"""csrc/gemm/sm90_packed_gemm.cu, for large batches on packed weights."""

import ctypes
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
from kernel_routes.tiles import TILE_COLUMNS, TILE_ROWS, ceil_div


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
        """How many output tiles there are, counting each split."""
        row_blocks = ceil_div(rows, self.row_tiles * TILE_ROWS)
        return ceil_div(tokens, self.tokens) * row_blocks * self.splits


def kernel_spec(
    schedule: Schedule, dtype: torch.dtype, *, fp32: bool, activation: Activation | None = None
) -> KernelSpec:
    segments = schedule.segments // schedule.splits
    sums = schedule.tokens // 2  # Of each thread.
    # `scratch` is each warp's own shared memory, in bytes.
    if (sums > 32 or sums * schedule.row_tiles > 256) and segments > 2:
        scratch = 4 * LANES * sums  # For a level of the tree that the registers cannot hold.
    elif activation is not None:
        scratch = LANES * sums  # For the half of its outputs that it hands to its partner.
    else:
        scratch = 0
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
    given = x
    x = operands.dense_rows(given)
    is_dense = x is given
    rows, columns = weight.shape
    halves = 2 if activation else 1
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
        header = weight.data.data_ptr()
        bias_address = operands.address_of(bias)
        first_tile = header + HEADER_BYTES
        run(header, weight.nbytes, bias_address, out.data_ptr(), x.data_ptr(), first_tile)

    return fill
