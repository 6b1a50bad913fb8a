"""Unpacks a stored weight as serving does, and compares it with the values that went in."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import upload
from kernel_routes.formats import stored as formats
from kernel_routes.formats import tiling
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.formats import unpack
from kernel_routes.tiles import TILE_ROWS

FAILURE = "it did not unpack to the values that were packed"
_BAND_WEIGHTS = 1 << 22


def _bands(stored: StoredWeight) -> Iterator[tuple[int, Tensor]]:
    """Each with its first row, counted through all the matrices of a stack."""
    (*_, rows, columns), groups = stored.shape, stored.groups
    if rows % TILE_ROWS == 0:  # No padding lies between the matrices, so a band may span several.
        groups, rows = 1, groups * rows
    down, across = tiling.tile_counts(rows, columns)
    step = max(1, _BAND_WEIGHTS // (TILE_ROWS * columns))
    device, base = devices.index_of(stored.data), formats.read_header(stored)[1]
    for group, start in itertools.product(range(groups), range(0, down, step)):
        first, count = group * down + start, min(step, down - start)
        height = min(count * TILE_ROWS, rows - start * TILE_ROWS)
        if device is None:
            band = stored.decode(slice(first * across, (first + count) * across), base)[:height]
        else:
            band = unpack.prepare(device, stored, (height, columns), first * TILE_ROWS)(stored)
        yield group * rows + start * TILE_ROWS, band


def comes_back(stored: StoredWeight, source: Tensor) -> bool:
    """Bit for bit. As a loader's, `source` may be on the host, and lack the last rows."""
    source = source.detach().flatten(0, -2)
    for first, band in _bands(stored):
        wanted = source[first : first + len(band)]
        if (wanted.device, wanted.dtype) != (band.device, band.dtype):
            wanted = upload.copy(band.new_empty(wanted.shape), wanted)
        if not torch.equal(band[: len(wanted)].view(torch.int16), wanted.view(torch.int16)):
            return False
    return True
