"""Arguments and launch of csrc/linear.cu."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_uint32, c_void_p

from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.device import gpu
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.formats.packed import HEADER_BYTES, layout_of
from kernel_routes.formats.packed_codec import LANES
from kernel_routes.ops.summation import SEGMENTS
from kernel_routes.ops.tiles import TOKEN_COUNTS, Tile, choose_tile


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("rows", c_int), ("columns", c_int))


class PackedMatrix(ctypes.Structure):
    _fields_ = (
        ("header", c_void_p),
        ("tiles", c_void_p),
        ("index", c_void_p),
        ("patches", c_void_p),
        ("patch_capacity", c_uint32),
        ("row_tiles", c_int),
        ("column_tiles", c_int),
    )


class Arguments(ctypes.Structure):
    _fields_ = (
        ("x", Matrix),
        ("plain", Matrix),
        ("packed", PackedMatrix),
        ("bias", c_void_p),
        ("out", c_void_p),
    )


@functools.cache
def kernel_spec(tile: Tile, *, packed: bool, aligned: bool) -> KernelSpec:
    macros = {
        "SEGMENTS": SEGMENTS,
        "ROW_TILES": tile.row_tiles,
        "TOKENS": tile.tokens,
        "STAGES": tile.stages,
        "PACKED": packed,
        "ALIGNED": aligned,
        "BLOCKS": tile.resident_blocks,
    }
    return KernelSpec("linear", tuple(macros.items()), SEGMENTS * LANES, tile.shared_bytes)


def _matrix(tensor: Tensor) -> Matrix:
    return Matrix(tensor.data_ptr(), tensor.stride(0), *tensor.shape)


def _is_aligned(matrix: Matrix) -> bool:
    """Whether every row starts and ends on a 16-byte boundary."""
    return (matrix.data or 0) % 16 == 0 and matrix.stride % 8 == 0 and matrix.columns % 8 == 0


def _packed_matrix(data: Tensor, rows: int, columns: int) -> PackedMatrix:
    layout, start = layout_of(rows, columns), data.data_ptr()
    return PackedMatrix(
        start,
        start + HEADER_BYTES,
        start + layout.index_start,
        start + layout.patch_start,
        layout.patch_capacity(data.numel()),
        layout.row_tiles,
        layout.column_tiles,
    )


def preload(weight: Tensor, max_tokens: int) -> None:
    """Compiles and loads what the weight's packed form will need, ahead of graph capture."""
    device = weight.get_device()
    for tokens in TOKEN_COUNTS:
        if tokens <= max_tokens:
            tile = choose_tile(gpu(device), tokens, *weight.shape)
            load_kernel(kernel_spec(tile, packed=True, aligned=True), device)


def launch(
    out: Tensor,
    x: Tensor,
    plain: Tensor | None,
    packed: Tensor | None,
    bias: Tensor | None,
    tile: Tile | None = None,
) -> None:
    """Fills `out`. With both forms of the weight, the kernel picks by the packed one's header."""
    (tokens, rows), columns, device = out.shape, x.shape[1], x.get_device()
    tile = tile or choose_tile(gpu(device), tokens, rows, columns)
    arguments = Arguments(
        _matrix(x),
        Matrix(None, 0, rows, columns) if plain is None else _matrix(plain),
        PackedMatrix() if packed is None else _packed_matrix(packed, rows, columns),
        None if bias is None else bias.data_ptr(),
        out.data_ptr(),
    )
    aligned = _is_aligned(arguments.x) and _is_aligned(arguments.plain)
    kernel = load_kernel(kernel_spec(tile, packed=packed is not None, aligned=aligned), device)
    kernel.launch((-(-rows // tile.rows), -(-tokens // tile.tokens)), arguments)
