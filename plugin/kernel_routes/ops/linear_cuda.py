"""Arguments and launch of csrc/linear.cu."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_uint32, c_void_p

import torch
from torch import Tensor

from kernel_routes import tiles
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.device import gpu
from kernel_routes.cuda.launch import Kernel, load_kernel
from kernel_routes.formats.packed import PackedWeight, layout_of
from kernel_routes.formats.stored import HEADER_BYTES, StoredWeight
from kernel_routes.formats.tiling import LANES, tile_counts
from kernel_routes.ops.projection import PreparedLaunch, Projection, plain_form
from kernel_routes.tiles import SEGMENTS, TOKEN_COUNTS, Tile, ceil_div

Weight = Tensor | StoredWeight
MOST_PROJECTIONS = 3


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("rows", c_int), ("columns", c_int))


class StoredMatrix(ctypes.Structure):
    _fields_ = (
        ("header", c_void_p),
        ("tiles", c_void_p),
        ("index", c_void_p),
        ("patches", c_void_p),
        ("patch_capacity", c_uint32),
        ("row_tiles", c_int),
        ("column_tiles", c_int),
    )


class ProjectionArguments(ctypes.Structure):
    _fields_ = (
        ("plain", Matrix),
        ("stored", StoredMatrix),
        ("bias", c_void_p),
        ("out", c_void_p),
        ("out_is_fp32", c_int),
        ("first_block", c_int),
    )


class Arguments(ctypes.Structure):
    """A kernel for fewer projections reads only the start of this."""

    _fields_ = (("x", Matrix), ("projections", ProjectionArguments * MOST_PROJECTIONS))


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


@functools.cache
def kernel_spec(
    tile: Tile, dtype: torch.dtype, format_number: int, projections: int, *, aligned: bool
) -> KernelSpec:
    macros = core_macros(tile, dtype, aligned=aligned)
    macros |= {"FORMAT": format_number, "PROJECTIONS": projections, "BLOCKS": tile.resident_blocks}
    return KernelSpec("linear", tuple(macros.items()), tile.segments * LANES, tile.shared_bytes)


def matrix(tensor: Tensor) -> Matrix:
    return Matrix(tensor.data_ptr(), tensor.stride(0), *tensor.shape)


def is_aligned(matrix: Matrix) -> bool:
    """Whether every row starts and ends on a 16-byte boundary."""
    return (matrix.data or 0) % 16 == 0 and matrix.stride % 8 == 0 and matrix.columns % 8 == 0


def stored_matrix(weight: StoredWeight) -> StoredMatrix:
    start = weight.data.data_ptr()
    found = StoredMatrix(start, start + HEADER_BYTES, None, None, 0, *tile_counts(*weight.shape))
    if isinstance(weight, PackedWeight):
        layout = layout_of(*weight.shape)
        found.index, found.patches = start + layout.index_start, start + layout.patch_start
        found.patch_capacity = layout.patch_capacity(weight.nbytes)
    return found


def _format_number(weights: Sequence[Weight]) -> int:
    return max(0 if isinstance(weight, Tensor) else weight.format_number for weight in weights)


def tile_for(
    device: int,
    tokens: int,
    weights: Sequence[Weight],
    segments: int = SEGMENTS,
    *,
    constant: bool = False,
) -> Tile:
    rows = sum(weight.shape[0] for weight in weights)
    early = constant and _format_number(weights) == 0  # Stored weights always are fetched early.
    tile = tiles.for_linear(gpu(device), tokens, rows, weights[0].shape[1], segments, early=early)
    return tiles.in_force(gpu(device), "linear", tokens, tile)


def preload(
    weights: Sequence[Weight], max_tokens: int, segments: int = SEGMENTS, *, constant: bool = False
) -> None:
    """Compiles and loads what one launch on these weights will need, ahead of graph capture."""
    device, dtype = weights[0].device, weights[0].dtype
    for tokens in TOKEN_COUNTS if device.type == "cuda" else ():
        if tokens <= max_tokens:
            tile = tile_for(device.index, tokens, weights, segments, constant=constant)
            spec = kernel_spec(tile, dtype, _format_number(weights), len(weights), aligned=True)
            load_kernel(spec, device.index)


def _describe(
    x: Tensor, projections: Sequence[Projection], tile: Tile
) -> tuple[Kernel, tuple[int, int], Arguments]:
    weights, device = [planned.weight for planned in projections], x.get_device()
    arguments, blocks = Arguments(matrix(x)), 0
    aligned = is_aligned(arguments.x)
    for i, (out, weight, bias) in enumerate(projections):
        plain = plain_form(weight)
        arguments.projections[i] = described = ProjectionArguments(
            Matrix(None, 0, *weight.shape) if plain is None else matrix(plain),
            StoredMatrix() if isinstance(weight, Tensor) else stored_matrix(weight),
            None if bias is None else bias.data_ptr(),
            out.data_ptr(),
            out.dtype == torch.float32,
            blocks,
        )
        aligned &= is_aligned(described.plain)
        blocks += ceil_div(weight.shape[0], tile.rows)
    spec = kernel_spec(tile, x.dtype, _format_number(weights), len(weights), aligned=aligned)
    return load_kernel(spec, device), (blocks, ceil_div(len(x), tile.tokens)), arguments


def launch(x: Tensor, projections: Sequence[Projection], tile: Tile) -> None:
    """One launch, for up to three weights that are plain or in one stored format."""
    kernel, grid, arguments = _describe(x, projections, tile)
    kernel.launch(grid, arguments)


def prepare(x: Tensor, planned: Projection, tile: Tile) -> PreparedLaunch:
    kernel, grid, template = _describe(x, [planned], tile)

    def launch_on(x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        arguments = Arguments.from_buffer_copy(template)
        only = arguments.projections[0]
        arguments.x.data, only.out = x.data_ptr(), out.data_ptr()
        only.bias = None if bias is None else bias.data_ptr()
        kernel.launch(grid, arguments)

    return launch_on


def launch_all(x: Tensor, projections: Sequence[Projection], *, constant: bool) -> None:
    formats = {type(p.weight) for p in projections if not isinstance(p.weight, Tensor)}
    step = MOST_PROJECTIONS if len(formats) <= 1 else 1
    for start in range(0, len(projections), step):
        group = projections[start : start + step]
        weights = [planned.weight for planned in group]
        launch(x, group, tile_for(x.get_device(), len(x), weights, constant=constant))
