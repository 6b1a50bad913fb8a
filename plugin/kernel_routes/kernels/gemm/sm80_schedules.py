"""Chooses a schedule for `sm80_packed_gemm`. Times are microseconds, as an H100 runs it."""

import functools

from kernel_routes.formats.packed import TILE_BYTES
from kernel_routes.kernels.gemm import sm80_core
from kernel_routes.kernels.gemm.sm80_packed_gemm import SPLITS, Schedule
from kernel_routes.tiles import TILE_COLUMNS, TILE_ROWS, Gpu, ceil_div

# This block spreads a small weight further, and has room for a whole tree.
_NARROW_BLOCK = sm80_core.Block(4, 1, 64, 3)
_STAGE_TIMES = {
    sm80_core.FOR_64_TOKENS: 0.4,
    sm80_core.FOR_128_TOKENS: 0.68,
    _NARROW_BLOCK: 0.23,
}
# A block with no other on its multiprocessor leaves it idle at each barrier.
_LONE_BLOCK_COST = 1.38
_START_TIME = 1.0
_REDUCE_TIME = 2.0
_BYTES_PER_MICROSECOND = 22e3  # From memory, for each multiprocessor.


def candidates(segments: int | None) -> list[Schedule]:
    """The candidates for that order of summation, or with None for any."""
    every = (
        Schedule(block, splits, segments or splits) for block in _STAGE_TIMES for splits in SPLITS
    )
    return [each for each in every if each.splits <= each.segments and each.fits_the_registers]


@functools.lru_cache(maxsize=1 << 14)
def choose(gpu: Gpu, tokens: int, rows: int, columns: int, segments: int | None) -> Schedule:
    tokens = ceil_div(tokens, 64) * 64  # Preloading tries only these.
    bandwidth = _BYTES_PER_MICROSECOND * gpu.multiprocessors
    read_time = ceil_div(rows, TILE_ROWS) * ceil_div(columns, TILE_COLUMNS) * TILE_BYTES / bandwidth

    def microseconds(schedule: Schedule) -> float:
        block, splits, _ = schedule
        blocks_each = ceil_div(schedule.tiles(tokens, rows) * splits, gpu.multiprocessors)
        stages = ceil_div(columns, splits * TILE_COLUMNS)
        block_time = stages * _STAGE_TIMES[block] + _START_TIME
        gemm_time = max(max(blocks_each, _LONE_BLOCK_COST) * block_time, read_time)
        if splits == 1:
            return gemm_time
        partial_bytes = 2 * 4 * splits * tokens * rows  # FP32 sums, written and then read.
        return gemm_time + (_REDUCE_TIME + partial_bytes / bandwidth)

    return min(candidates(segments), key=microseconds)
