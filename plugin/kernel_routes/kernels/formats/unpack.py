"""csrc/formats/unpack.cu. It needs no host sync, so a graph can capture it."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.formats.tiling import LANES, tile_counts
from kernel_routes.kernels import operands
from kernel_routes.tiles import TILE_COLUMNS, TILE_ROWS, ceil_div

SLOT_BYTES = 2048  # A tile with every patch, or unpacked.
_WARPS = 4
_TILES = 2


class Arguments(ctypes.Structure):
    _fields_ = (("weight", operands.StoredMatrix), ("out", c_void_p), ("first_row_tile", c_int))


def kernel_spec(kind: type[StoredWeight], dtype: torch.dtype) -> KernelSpec:
    macros, reader = operands.reader_of(kind)
    macros |= {"FP16": dtype == torch.float16, "WARPS": _WARPS, "TILES": _TILES}
    sizes = _WARPS * LANES, _WARPS * _TILES * SLOT_BYTES
    return KernelSpec("unpack", tuple(macros.items()), *sizes, reader=reader)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """An output. The kernel writes whole tiles, so it is a view of a padded one."""
    *groups, rows, columns = shape
    padded = *groups, rows + -rows % TILE_ROWS, columns + -columns % TILE_COLUMNS
    out = torch.empty(padded, dtype=dtype, device=device)
    return out if padded == shape else out[..., :rows, :columns]


def prepare(
    device: int, weight: StoredWeight, shape: tuple[int, ...], first_row: int = 0
) -> Callable[[StoredWeight], Tensor]:
    """For the whole weight, or a band of a matrix that starts at a multiple of 16 rows."""
    row_tiles, column_tiles = tile_counts(*shape)
    arguments = Arguments(operands.stored_matrix(weight), None, first_row // TILE_ROWS)
    grid = row_tiles, ceil_div(column_tiles, _WARPS * _TILES)
    spec = kernel_spec(type(weight), weight.dtype)
    run = launch.prepare(spec, device, grid, arguments, "weight.header", "weight.bytes", "out")

    def unpack(weight: StoredWeight) -> Tensor:
        out = empty(shape, weight.dtype, weight.device)
        run(weight.data.data_ptr(), weight.nbytes, out.data_ptr())
        return out

    return unpack
