"""csrc/gemm/sm80_packed_gemm.cu, for middle batches on stored weights on GPUs other than Hopper."""

import ctypes
from ctypes import c_int
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import reduce_partials, sm80_core
from kernel_routes.kernels.gemm.plain_gemm import Gemm
from kernel_routes.kernels.gemm.sm80_core import Block
from kernel_routes.tiles import TILE_COLUMNS, ceil_div

SPLITS = (1, 2, 4, 8)
_MOST_SUMS = 128  # That a thread's registers hold, over all levels of the tree.


class Arguments(ctypes.Structure):
    _fields_ = (
        ("x", operands.Matrix),
        ("weight", operands.StoredMatrix),
        ("gemm", Gemm),
        ("out_is_fp32", c_int),
        *operands.pointers("bias", "out"),
    )


class Schedule(NamedTuple):
    block: Block
    splits: int  # Blocks that share one output tile's K, each taking a subtree.
    segments: int  # Over all splits. This alone changes bits.

    @property
    def fits_the_registers(self) -> bool:
        return self.block.sums * (self.segments // self.splits).bit_length() <= _MOST_SUMS

    def tiles(self, tokens: int, rows: int) -> int:
        return ceil_div(tokens, self.block.tokens) * ceil_div(rows, self.block.rows)


def kernel_spec(schedule: Schedule, dtype: torch.dtype, kind: type[StoredWeight]) -> KernelSpec:
    macros = {"FP16": dtype == torch.float16, "SEGMENTS": schedule.segments // schedule.splits}
    return sm80_core.kernel_spec("sm80_packed_gemm", schedule.block, kind, macros)


def prepare(
    device: int, x: Tensor, weight: StoredWeight, out: Tensor, schedule: Schedule
) -> reduce_partials.Fill:
    """x's rows are aligned, and the weight has a multiple of 4 rows."""
    given = x
    x = operands.dense_rows(given)
    is_dense = x is given
    rows, columns = weight.shape
    splits = schedule.splits
    segment_depth = ceil_div(columns, schedule.segments * TILE_COLUMNS) * TILE_COLUMNS
    arguments = Arguments(
        operands.matrix(x),
        operands.stored_matrix(weight),
        Gemm(len(x), rows, columns, segment_depth, splits),
        out_is_fp32=splits > 1 or out.dtype == torch.float32,
    )
    spec = kernel_spec(schedule, x.dtype, type(weight))
    grid = schedule.tiles(len(x), rows), splits
    fields = "x.data", "weight.header", "weight.bytes", "bias", "out"
    run = launch.prepare(spec, device, grid, arguments, *fields)

    def fill(x: Tensor, weight: StoredWeight, bias: Tensor | None, out: Tensor) -> None:
        x = x if is_dense else operands.dense_rows(x)
        data = weight.data
        run(x.data_ptr(), data.data_ptr(), data.numel(), operands.address_of(bias), out.data_ptr())

    if splits == 1:
        return fill
    sums = torch.empty((splits, len(x), rows), dtype=torch.float32, device="meta")
    return reduce_partials.after(fill, device, sums, out, x.dtype)
