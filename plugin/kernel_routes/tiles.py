"""How much work one block of the core takes, on each architecture. Imports no torch.

A tile changes speed, and never a bit.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from kernel_routes import envs
from kernel_routes.errors import ConfigError

# What a warp fetches at a time, and the order of summation. csrc/common/types.cuh agrees.
TILE_ROWS, TILE_COLUMNS = 16, 64
STEP_COLUMNS = 16
SEGMENTS = 8
# The gated residual's down projection is so narrow that 8 blocks share each row tile's K.
DOWN_SEGMENTS, DOWN_SPLITS = 32, 8

HOPPER = 90  # The first with dependent launches and clusters.
TOKEN_COUNTS = (8, 16, 32)
MAX_DECODE_TOKENS = TOKEN_COUNTS[-1]  # Larger batches have kernels of their own.


@dataclass(frozen=True)
class Gpu:
    arch: int
    multiprocessors: int
    shared_bytes: int  # The most that one block can opt in to.


@dataclass(frozen=True)
class Tile:
    row_tiles: int
    tokens: int
    stages: int
    # Unlike the rest, these two are part of the order of summation.
    variant: int = 80  # The oldest architecture that has every instruction in the kernel.
    segments: int = SEGMENTS  # How many of K's segments this block sums, with a warp for each.
    early: bool = False  # Fetches plain weights while the previous kernel still runs.
    cluster: int = 0  # How many blocks reduce through one block's shared memory, if any do.
    gpu_shared_bytes: int = field(default=227 * 1024, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}x{self.stages}"

    @property
    def rows(self) -> int:
        return self.row_tiles * TILE_ROWS

    @property
    def shared_bytes(self) -> int:
        rings = self.segments * self.stages * (self.rows + self.tokens) * TILE_COLUMNS * 2
        return rings + self.cluster * self.rows * self.tokens * 4

    @property
    def resident_blocks(self) -> int:
        """How many blocks the compiler must leave registers for, on one multiprocessor."""
        by_registers = {1: 3 if self.variant >= 80 else 2, 2: 2}.get(self.row_tiles, 1)
        return max(1, min(by_registers, self.gpu_shared_bytes // self.shared_bytes))


@dataclass(frozen=True)
class Architecture:
    example: Gpu  # Stands in where there is no device to ask.
    largest: Tile  # No kernel's tile exceeds this in any direction.
    measured: tuple[str, ...] = ()  # The kernels whose tiles were timed there.


def _example(arch: int, multiprocessors: int, shared_kib: int) -> Gpu:
    return Gpu(arch, multiprocessors, shared_kib * 1024)


TABLE = {
    # With no asynchronous copies, more stages would gain nothing.
    70: Architecture(_example(70, 80, 96), Tile(1, 16, 1, variant=70)),
    75: Architecture(_example(75, 40, 64), Tile(1, 16, 1, variant=75)),
    80: Architecture(_example(80, 108, 163), Tile(4, 32, 5)),
    86: Architecture(_example(86, 84, 99), Tile(2, 32, 3)),
    89: Architecture(_example(89, 128, 99), Tile(2, 32, 3)),
    90: Architecture(_example(90, 132, 227), Tile(4, 32, 5), measured=envs.TILED_KERNELS),
    100: Architecture(_example(100, 148, 227), Tile(4, 32, 5)),
    120: Architecture(_example(120, 170, 99), Tile(2, 32, 3)),
}


def architecture(arch: int) -> Architecture:
    """The table's row, or that of the nearest older architecture."""
    return TABLE[max((known for known in TABLE if known <= arch), default=min(TABLE))]


def has_measured_row(arch: int) -> bool:
    return arch in TABLE and bool(TABLE[arch].measured)


def token_class(tokens: int) -> int:
    return next((count for count in TOKEN_COUNTS if tokens <= count), TOKEN_COUNTS[-1])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def segment_columns(columns: int, segments: int = SEGMENTS) -> int:
    """K is cut into runs of this length, the last ones padded with zeros."""
    return ceil_div(columns, segments * STEP_COLUMNS) * STEP_COLUMNS


def row_tiles_per_multiprocessor(gpu: Gpu, rows: int) -> int:
    return ceil_div(rows, TILE_ROWS * gpu.multiprocessors)


def waves(gpu: Gpu, rows: int, row_tiles: int) -> int:
    """How many rounds the grid takes if each multiprocessor runs one block at a time."""
    return ceil_div(row_tiles_per_multiprocessor(gpu, rows), row_tiles)


def _preferred_for_linear(gpu: Gpu, tokens: int, rows: int, columns: int) -> Tile:
    """A grid that fits in one wave gets blocks so large that a multiprocessor holds only its share.

    With PDL overlap, the blocks would otherwise pile up on the first multiprocessors to fall free.
    """
    load = row_tiles_per_multiprocessor(gpu, rows)
    if tokens <= 16 and 1024 <= columns < 1536 and 1 < load <= 8:  # A warp's walk is short.
        return Tile(2, token_class(tokens), 2)
    if tokens <= 8:
        if load == 4:
            return Tile(2, 8, 2)
        return Tile(1, 8, 4 if load <= 2 and columns > 4096 else 3)
    if tokens <= 16:
        is_tall = load > (16 if gpu.arch == HOPPER else 8)
        if load == 4 or is_tall:
            return Tile(2, 16, 2)
        return Tile(1, 16, 3 if load <= 2 else 2)
    # A block's activations cost it about as much as one more row tile.
    row_tiles = min(range(1, 5), key=lambda count: waves(gpu, rows, count) * (count + 1))
    return Tile(row_tiles, 32, 3 if row_tiles == 2 else 2)


def fitted(gpu: Gpu, tile: Tile) -> Tile:
    """Shrinks the tile to its architecture's largest, and then to the device's shared memory."""
    largest = architecture(gpu.arch).largest
    tile = replace(
        tile,
        row_tiles=min(tile.row_tiles, largest.row_tiles),
        tokens=min(tile.tokens, largest.tokens),
        stages=min(tile.stages, largest.stages),
        variant=largest.variant,
        gpu_shared_bytes=gpu.shared_bytes,
    )
    while tile.shared_bytes > gpu.shared_bytes:
        if tile.row_tiles > 1 and tile.stages <= 2:
            tile = replace(tile, row_tiles=tile.row_tiles - 1)
        elif tile.stages > 1:
            tile = replace(tile, stages=tile.stages - 1)
        elif tile.tokens > TOKEN_COUNTS[0]:
            tile = replace(tile, tokens=tile.tokens // 2)
        else:
            raise ValueError(f"No tile for {tile.segments} warps fits sm_{gpu.arch}.")
    return tile


# What calibration has measured, by GPU, class of batch, rows and columns.
CALIBRATED: dict[tuple[Gpu, int, int, int], envs.TileSize] = {}


def for_linear(
    gpu: Gpu, tokens: int, rows: int, columns: int, segments: int = SEGMENTS, *, early: bool = False
) -> Tile:
    tile = table_for_linear(gpu, tokens, rows, columns, segments, early=early)
    size = CALIBRATED.get((gpu, token_class(tokens), rows, columns))
    return tile if size is None or early else resized(gpu, tile, size)


@functools.lru_cache(maxsize=4096)
def table_for_linear(
    gpu: Gpu, tokens: int, rows: int, columns: int, segments: int = SEGMENTS, *, early: bool = False
) -> Tile:
    tile = _preferred_for_linear(gpu, tokens, rows, columns)
    # A ring that holds most of a segment would wait for all of it before it multiplies.
    half_a_segment = segment_columns(columns, segments) // (2 * TILE_COLUMNS)
    tile = replace(tile, stages=min(tile.stages, max(2, half_a_segment)), segments=segments)
    if early and gpu.arch >= HOPPER:
        # A small grid then does better on fewer blocks, which leave room for the next launch.
        is_small = tile.tokens == 8 and row_tiles_per_multiprocessor(gpu, rows) == 2
        tile = replace(tile, early=True, row_tiles=2 if is_small else tile.row_tiles)
    return fitted(gpu, tile)


def _for_short_walks(
    gpu: Gpu, tokens: int, walk: int, warps: int, *, early: bool, cluster: int
) -> Tile:
    """A deeper ring would leave no room for the next launch's blocks."""
    stages = min(ceil_div(walk, TILE_COLUMNS), 3)
    tile = Tile(1, token_class(tokens), stages, segments=warps)
    if gpu.arch >= HOPPER:
        tile = replace(tile, early=early, cluster=cluster)
    return fitted(gpu, tile)


@functools.lru_cache(maxsize=4096)
def for_down(gpu: Gpu, tokens: int, columns: int, *, early: bool = False) -> Tile:
    walk = segment_columns(columns, DOWN_SEGMENTS)
    warps = DOWN_SEGMENTS // DOWN_SPLITS
    return _for_short_walks(gpu, tokens, walk, warps, early=early, cluster=DOWN_SPLITS)


@functools.lru_cache(maxsize=4096)
def for_mix(gpu: Gpu, tokens: int, rank: int, streams: int, *, early: bool = False) -> Tile:
    return _for_short_walks(gpu, tokens, rank, streams, early=early, cluster=0)


def resized(gpu: Gpu, tile: Tile, size: envs.TileSize) -> Tile:
    tile = replace(tile, row_tiles=size.rows // TILE_ROWS, tokens=size.tokens, stages=size.stages)
    if tile.shared_bytes > gpu.shared_bytes:
        raise ConfigError(
            f"The tile {tile} needs {tile.shared_bytes // 1024} KiB of shared memory, "
            f"and the limit on sm_{gpu.arch} is {gpu.shared_bytes // 1024} KiB."
        )
    return tile


def forced_size(
    kernel: str, tokens: int, environment: envs.Environment | None = None
) -> envs.TileSize | None:
    """An entry that names the kernel holds for batches of its own class; a bare one, for all."""
    sizes = envs.TILE.get(environment)
    return sizes.get((kernel, token_class(tokens))) or sizes.get(None)


def in_force(
    gpu: Gpu, kernel: str, tokens: int, tile: Tile, environment: envs.Environment | None = None
) -> Tile:
    """The table's `tile`, unless KERNEL_ROUTES_TILE says otherwise."""
    size = forced_size(kernel, tokens, environment)
    try:
        return tile if size is None else resized(gpu, tile, size)
    except ConfigError as error:
        raise ConfigError(f"{envs.TILE.name}, for the {kernel} kernel: {error}") from None


def examples(
    gpu: Gpu,
    environment: envs.Environment | None = None,
    kernels: Collection[str] = envs.TILED_KERNELS,
) -> dict[tuple[str, int], Tile]:
    """Each kernel's tile for each class of batch, at typical sizes. Raises if one cannot fit."""
    return {
        (kernel, tokens): in_force(gpu, kernel, tokens, choose(gpu, tokens, *sizes), environment)
        for kernel, choose, sizes in (
            ("linear", for_linear, (4096, 4096)),
            ("down", for_down, (10240,)),
            ("mix", for_mix, (320, 4)),
        )
        for tokens in TOKEN_COUNTS
        if kernel in kernels
    }
