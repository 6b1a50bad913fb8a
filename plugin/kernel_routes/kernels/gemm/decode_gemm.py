"""csrc/gemm/decode_gemm.cu, the decode kernel."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p
from typing import Any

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
    return KernelSpec("decode_gemm", tuple(macros.items()), *sizes, reader=reader)


def prepare(
    device: int, x: Tensor, weights: Sequence[Weight], outs: Sequence[Tensor], tile: Tile
) -> Fill:
    """One launch, for up to three weights that are plain or in one stored format."""
    rows = operands.dense_rows(x)
    is_dense = rows is x
    arguments = Arguments(matrix(rows))
    aligned = operands.is_aligned(rows)
    fields = ["x.data", "bias"]
    kind = None
    blocks = 0
    for i, (weight, out) in enumerate(zip(weights, outs, strict=True)):
        projection = arguments.projections[i]
        names = ["out", "plain.data"]
        plain = operands.plain_tensor(weight)
        if plain is None:
            projection.plain = Matrix(None, 0, *weight.shape)
        else:
            projection.plain = matrix(plain)
            aligned = aligned and operands.is_aligned(plain)
        if isinstance(weight, StoredWeight):
            kind = type(weight)
            projection.stored = operands.stored_matrix(weight)
            names += "stored.header", "stored.bytes"
        projection.out_is_fp32 = out.dtype == torch.float32
        projection.first_block = blocks
        fields += [f"projections.{i}.{name}" for name in names]
        blocks += ceil_div(weight.shape[0], tile.rows)
    spec = kernel_spec(tile, x.dtype, kind, len(weights), aligned=aligned)
    grid = blocks, ceil_div(len(rows), tile.tokens)
    run = launch.prepare(spec, device, grid, arguments, *fields)
    are_plain = [(i, isinstance(weight, Tensor)) for i, weight in enumerate(weights)]

    def fill(
        x: Tensor, weights: Sequence[Any], bias: Tensor | None, outs: Sequence[Tensor]
    ) -> None:
        x = x if is_dense else operands.dense_rows(x)
        addresses = [x.data_ptr(), 0 if bias is None else bias.data_ptr()]
        for i, is_plain in are_plain:
            if is_plain:
                addresses += outs[i].data_ptr(), weights[i].data_ptr()
            else:
                data = weights[i].data
                unpacked = weights[i].original
                plain = 0 if unpacked is None else unpacked.data_ptr()
                addresses += outs[i].data_ptr(), plain, data.data_ptr(), data.numel()
        run(*addresses)

    def fill_one(
        x: Tensor, weights: Sequence[Any], bias: Tensor | None, outs: Sequence[Tensor]
    ) -> None:
        """A shorter `fill` for a layer's usual call: a dense x and one packed weight."""
        data = weights[0].data
        bias_address = 0 if bias is None else bias.data_ptr()
        run(x.data_ptr(), bias_address, outs[0].data_ptr(), 0, data.data_ptr(), data.numel())

    is_usual = is_dense and len(weights) == 1 and operands.plain_tensor(weights[0]) is None
    return fill_one if is_usual else fill
