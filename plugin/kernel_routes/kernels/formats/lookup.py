"""csrc/formats/lookup.cu, and its CPU path."""

import ctypes
from collections.abc import Callable
from ctypes import c_int

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats import stored, tiling
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels import operands
from kernel_routes.tiles import TILE_ROWS

Fill = Callable[[Tensor, Tensor, PackedWeight], None]  # Takes out, the ids and the weight.
_THREADS = 256


class Arguments(ctypes.Structure):
    _fields_ = (
        ("weight", operands.StoredMatrix),
        *operands.pointers("ids", "out"),
        ("rows", c_int),
        ("columns", c_int),
    )


def kernel_spec(dtype: torch.dtype, ids: torch.dtype) -> KernelSpec:
    macros = operands.reader_of(PackedWeight)[0]
    macros |= {"FP16": dtype == torch.float16, "WIDE_IDS": ids == torch.int64, "THREADS": _THREADS}
    return KernelSpec("lookup", tuple(macros.items()), _THREADS, 0)


def _fill_on_cpu(out: Tensor, ids: Tensor, weight: PackedWeight) -> None:
    rows, columns = weight.shape
    ids = ids.flatten()
    if not ((ids >= 0) & (ids < rows)).all():
        raise IndexError(f"An id lies outside the {rows} rows of the embedding.")
    _, base = stored.read_header(weight)
    _, column_tiles = tiling.tile_counts(rows, columns)
    for row_tile in (ids // TILE_ROWS).unique().tolist():
        band = weight.decode(slice(row_tile * column_tiles, (row_tile + 1) * column_tiles), base)
        here = ids // TILE_ROWS == row_tile
        out.view(-1, columns)[here] = band[ids[here] % TILE_ROWS]


def prepare(device: int | None, ids: Tensor, weight: PackedWeight) -> Fill:
    """The weight has an even number of columns. On a GPU, an id that it lacks gives NaN."""
    if device is None:
        return _fill_on_cpu
    spec = kernel_spec(weight.dtype, ids.dtype)
    arguments = Arguments(operands.stored_matrix(weight), None, None, *weight.shape)
    fields = "weight.header", "weight.bytes", "ids", "out"
    run = launch.prepare(spec, device, (ids.numel(), 1), arguments, *fields)

    def fill(out: Tensor, ids: Tensor, weight: PackedWeight) -> None:
        ids = ids.contiguous()
        run(weight.data.data_ptr(), weight.nbytes, ids.data_ptr(), out.data_ptr())

    return fill
