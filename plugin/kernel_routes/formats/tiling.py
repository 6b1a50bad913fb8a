"""What the formats share: tiles of 16 x 64 weights, dealt to a warp's lanes in operand order."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernel_routes.tiles import TILE_COLUMNS, TILE_ROWS, ceil_div

LANES = 32
PLANES = 3  # Of 16 bytes a lane: two hold a byte of each weight, and the third a nibble.
# Bands bound the temporary memory. The CPU's fit its cache; the GPU's hide the launches.
_CPU_BAND_WEIGHTS = 1 << 20
_GPU_BAND_WEIGHTS = 1 << 23
Band = tuple[Any, ...]  # Indexes a weight: its group, if it has any, and then a slice of rows.


def tile_counts(*shape: int) -> tuple[int, int]:
    """Row tiles and column tiles. Groups lie one below the other, each padded to whole tiles."""
    *groups, rows, columns = shape
    return math.prod(groups) * ceil_div(rows, TILE_ROWS), ceil_div(columns, TILE_COLUMNS)


def bands(shape: tuple[int, ...], device: torch.device) -> Iterator[tuple[Band, slice]]:
    """Splits a weight into bands of whole tile rows; yields each one with its tiles."""
    *groups, rows, columns = shape
    row_tiles, column_tiles = tile_counts(rows, columns)
    weights = _CPU_BAND_WEIGHTS if device.type == "cpu" else _GPU_BAND_WEIGHTS
    step = max(1, weights // (TILE_ROWS * columns))
    for group, start in itertools.product(range(math.prod(groups)), range(0, row_tiles, step)):
        end = min(start + step, row_tiles)
        first = group * row_tiles
        band = slice(start * TILE_ROWS, min(end * TILE_ROWS, rows))
        tiles = slice((first + start) * column_tiles, (first + end) * column_tiles)
        yield (group, band) if groups else (band,), tiles


def to_lanes(band: Tensor, filler: int) -> Tensor:
    """16-bit [rows, columns] -> int16 [tiles, lanes, 32], padded with the filler's bits."""
    rows, columns = band.shape
    padding = (0, -columns % TILE_COLUMNS, 0, -rows % TILE_ROWS)
    bits = torch.nn.functional.pad(band.view(torch.int16), padding, value=filler)
    # Dimensions: row tile, row half, row, column tile, step, column half, column pair.
    pairs = bits.flatten().view(torch.int32).view(-1, 2, 8, bits.shape[1] // TILE_COLUMNS, 4, 2, 4)
    return pairs.permute(0, 3, 2, 6, 4, 5, 1).reshape(-1, LANES, 16).view(torch.int16)


def from_lanes(lanes: Tensor, columns: int) -> Tensor:
    """The inverse of to_lanes, as int16, with the rows of padding left on."""
    column_tiles = ceil_div(columns, TILE_COLUMNS)
    pairs = lanes.view(torch.int32).view(-1, column_tiles, 8, 4, 4, 2, 2)
    band = pairs.permute(0, 6, 2, 1, 4, 5, 3).reshape(-1, column_tiles * TILE_COLUMNS // 2)
    return band.view(torch.int16)[:, :columns]


def split_bytes(lanes: Tensor) -> tuple[Tensor, Tensor]:
    """The high and the low byte of each value."""
    return (lanes >> 8).to(torch.uint8), lanes.to(torch.uint8)


def merge_bytes(high: Tensor, low: Tensor) -> Tensor:
    return (high.to(torch.int16) << 8) | low


def rotate_left(words: Tensor, bits: int) -> Tensor:
    bits %= 32
    return (words << bits) | ((words >> (32 - bits)) & (2**bits - 1)) if bits else words


def merge_nibbles(nibbles: Tensor) -> Tensor:
    """Eight bytes with four bits in use -> one word; the second four are rotated into the gaps."""
    first, second = nibbles.view(torch.int32).unflatten(-1, (4, 2)).unbind(-1)
    return torch.bitwise_or(first, rotate_left(second, -4))


def split_nibbles(words: Tensor, mask: int) -> Tensor:
    """The inverse of merge_nibbles, for bytes whose bits in use were `mask`."""
    return torch.stack((words, rotate_left(words, 4)), dim=-1).flatten(-2).view(torch.uint8) & mask


def to_planes(whole_bytes: Tensor, nibbles: Tensor) -> Tensor:
    """Two uint8 [tiles, lanes, 32] -> int32 [tiles, planes, lanes, 4]"""
    words = whole_bytes.view(torch.int32)
    return torch.stack((words[..., :4], words[..., 4:], merge_nibbles(nibbles)), dim=1)


def from_planes(planes: Tensor, nibble_mask: int) -> tuple[Tensor, Tensor]:
    whole_bytes = torch.cat((planes[:, 0], planes[:, 1]), dim=-1).view(torch.uint8)
    return whole_bytes, split_nibbles(planes[:, 2], nibble_mask)
