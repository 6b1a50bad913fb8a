"""csrc/linear.cu, the decode kernel."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import operands
from kernel_routes.kernels.operands import Matrix, StoredMatrix, Weight, matrix
from kernel_routes.tiles import Tile, ceil_div

MOST_WEIGHTS = 3
_FIELDS = ("out", "plain.data", "stored.header", "stored.bytes")
# Takes x, the weights, the bias and the outputs, which are dense, and FP32 or of x's type.
Fill = Callable[[Tensor, Sequence[Weight], Tensor | None, Sequence[Tensor]], None]


class Projection(ctypes.Structure):
    _fields_ = (
        ("plain", Matrix),
        ("stored", StoredMatrix),
        ("out", c_void_p),
        ("out_is_fp32", c_int),
        ("first_block", c_int),
    )


class Arguments(ctypes.Structure):
    """A kernel for fewer projections reads only the start of this."""

    _fields_ = (("x", Matrix), ("bias", c_void_p), ("projections", Projection * MOST_WEIGHTS))


def core_macros(tile: Tile, dtype: torch.dtype, *, aligned: bool) -> dict[str, int]:
    return {
        "VARIANT": tile.variant,
        "FP16": dtype == torch.float16,
        "SEGMENTS": tile.segments,
        "ROW_TILES": tile.row_tiles,
        "TOKENS": tile.tokens,
        "STAGES": tile.stages,
        "ALIGNED": aligned,
        "EARLY": tile.early,
    }


def kernel_spec(
    tile: Tile, dtype: torch.dtype, kind: type[StoredWeight] | None, weights: int, *, aligned: bool
) -> KernelSpec:
    macros, reader = operands.reader_of(kind)
    macros |= core_macros(tile, dtype, aligned=aligned)
    macros |= {"PROJECTIONS": weights, "BLOCKS": tile.resident_blocks}
    sizes = tile.segments * LANES, tile.shared_bytes
    return KernelSpec("linear", tuple(macros.items()), *sizes, reader=reader)


def prepare(
    device: int, x: Tensor, weights: Sequence[Weight], outs: Sequence[Tensor], tile: Tile
) -> Fill:
    """One launch, for up to three weights that are plain or in one stored format."""
    x, kind, blocks = operands.dense_rows(x), None, 0
    arguments, aligned, fields = Arguments(matrix(x)), operands.is_aligned(x), ["x.data", "bias"]
    for i, (weight, out) in enumerate(zip(weights, outs, strict=True)):
        projection = arguments.projections[i]
        projection.plain = Matrix(None, 0, *weight.shape)
        if (plain := operands.plain_form(weight)) is not None:
            projection.plain, aligned = matrix(plain), aligned and operands.is_aligned(plain)
        if isinstance(weight, StoredWeight):
            projection.stored, kind = operands.stored_matrix(weight), type(weight)
        projection.out_is_fp32, projection.first_block = out.dtype == torch.float32, blocks
        fields += [f"projections.{i}.{name}" for name in _FIELDS]
        blocks += ceil_div(weight.shape[0], tile.rows)
    spec = kernel_spec(tile, x.dtype, kind, len(weights), aligned=aligned)
    run = launch.prepare(spec, device, (blocks, ceil_div(len(x), tile.tokens)), arguments, *fields)

    def fill(
        x: Tensor, weights: Sequence[Weight], bias: Tensor | None, outs: Sequence[Tensor]
    ) -> None:
        x = operands.dense_rows(x)
        addresses = [x.data_ptr(), operands.address_of(bias)]
        for weight, out in zip(weights, outs, strict=False):
            if isinstance(weight, Tensor):
                addresses += out.data_ptr(), weight.data_ptr(), 0, 0
            else:
                original = operands.address_of(weight.original)
                addresses += out.data_ptr(), original, weight.data.data_ptr(), weight.nbytes
        run(*addresses)

    return fill
