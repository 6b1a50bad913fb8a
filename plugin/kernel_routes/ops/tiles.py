"""How much work one block of the core takes. A tile changes speed, and never a bit."""

import functools
import math
from dataclasses import dataclass, replace

from kernel_routes.cuda.device import FIRST_ARCH_WITH_DEPENDENT_LAUNCH, Gpu
from kernel_routes.formats.tiling import TILE_COLUMNS, TILE_ROWS
from kernel_routes.ops.summation import SEGMENTS, segment_columns

TOKEN_COUNTS = (8, 16, 32)
_MOST_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Tile:
    row_tiles: int
    tokens: int
    stages: int
    # Unlike the rest, these two are part of the order of summation.
    variant: int = 80  # Whose instructions the kernel keeps to.
    segments: int = SEGMENTS  # Fewer for a shard of K. Each has a warp.
    early: bool = False  # Fetches plain weights while the previous kernel still runs.

    @property
    def rows(self) -> int:
        return self.row_tiles * TILE_ROWS

    @property
    def shared_bytes(self) -> int:
        return self.segments * self.stages * (self.rows + self.tokens) * TILE_COLUMNS * 2

    @property
    def resident_blocks(self) -> int:
        """How many blocks the compiler must leave registers for, on one multiprocessor."""
        by_registers = {1: 3 if self.variant >= 80 else 2, 2: 2}.get(self.row_tiles, 1)
        return max(1, min(by_registers, _MOST_SHARED_BYTES // self.shared_bytes))


def row_tiles_per_multiprocessor(gpu: Gpu, rows: int) -> int:
    return math.ceil(rows / (TILE_ROWS * gpu.multiprocessors))


def waves(gpu: Gpu, rows: int, row_tiles: int) -> int:
    """How many rounds the grid takes if each multiprocessor runs one block at a time."""
    return math.ceil(row_tiles_per_multiprocessor(gpu, rows) / row_tiles)


def _preferred(gpu: Gpu, tokens: int, rows: int) -> Tile:
    """Tuned on Hopper. A grid that fits in one wave gets blocks so large that each multiprocessor
    holds just its share: a dependent launch would otherwise pile them on the first ones free."""
    load = row_tiles_per_multiprocessor(gpu, rows)
    if tokens <= 8:
        return Tile(2, 8, 2) if load == 4 else Tile(1, 8, 4 if load <= 2 else 3)
    if tokens <= 16:
        return Tile(2, 16, 2) if load == 4 or load > 8 else Tile(1, 16, 3 if load <= 2 else 2)
    # A block's activations cost it about as much as one more row tile.
    row_tiles = min(range(1, 5), key=lambda count: waves(gpu, rows, count) * (count + 1))
    return Tile(row_tiles, 32, 3 if row_tiles == 2 else 2)


@functools.lru_cache(maxsize=4096)
def choose_tile(gpu: Gpu, tokens: int, rows: int, columns: int, segments: int = SEGMENTS) -> Tile:
    if gpu.arch < 80:  # With no asynchronous copies, more stages would gain nothing.
        return Tile(1, 8 if tokens <= 8 else 16, 1, 75 if gpu.arch >= 75 else 70, segments)
    tile = _preferred(gpu, tokens, rows)
    # A ring that holds most of a segment would wait for all of it before it multiplies.
    half_a_segment = segment_columns(columns, segments) // (2 * TILE_COLUMNS)
    tile = replace(tile, stages=min(tile.stages, max(2, half_a_segment)), segments=segments)
    while tile.shared_bytes > gpu.shared_bytes:
        if tile.stages > 2 or tile.row_tiles == 1:
            tile = replace(tile, stages=tile.stages - 1)
        else:
            tile = replace(tile, row_tiles=tile.row_tiles - 1)
    return tile


def for_constant_weights(gpu: Gpu, tile: Tile, rows: int) -> Tile:
    """Where nothing in flight writes the plain weights, a launch overlaps its predecessor. A small
    grid then does better on fewer, larger blocks, which leave multiprocessors to the next one."""
    if gpu.arch < FIRST_ARCH_WITH_DEPENDENT_LAUNCH:
        return tile
    is_narrow = tile.tokens == 8 and row_tiles_per_multiprocessor(gpu, rows) == 2
    wider = replace(tile, row_tiles=2)
    fits = wider.shared_bytes <= gpu.shared_bytes
    return replace(wider if is_narrow and fits else tile, early=True)
