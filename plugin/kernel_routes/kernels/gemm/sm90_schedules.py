"""Chooses a schedule for `sm90_packed_gemm`. Times are microseconds on an H100."""

import functools

from kernel_routes.formats.packed import TILE_BYTES
from kernel_routes.kernels.gemm.sm90_packed_gemm import Schedule
from kernel_routes.tiles import MAX_DECODE_TOKENS, SEGMENTS, TILE_COLUMNS, TILE_ROWS, Gpu, ceil_div

# For one stage, by a block's tokens and row tiles.
_WIDE_STAGE_TIMES = {
    (64, 8): 0.38,
    (64, 12): 0.43,
    (128, 8): 0.41,
    (128, 12): 0.53,
    (160, 8): 0.46,
    (192, 8): 0.5,
    (256, 8): 0.62,
}
# These spread a narrow weight over more multiprocessors, where one block takes the whole batch.
_NARROW_STAGE_TIMES = {(64, 4): 0.28, (128, 4): 0.31}
_DECODE_STAGE_TIMES = {(MAX_DECODE_TOKENS, 8): 0.32, (MAX_DECODE_TOKENS, 12): 0.38}
_STAGE_TIMES = _WIDE_STAGE_TIMES | _NARROW_STAGE_TIMES | _DECODE_STAGE_TIMES
_BLOCKS = (*_WIDE_STAGE_TIMES, *_NARROW_STAGE_TIMES)
# The blocks with room for the tree's four sums.
_TALL_TREE_BLOCK = (64, 12)
_TREE_BLOCKS = ((64, 8), _TALL_TREE_BLOCK, (128, 8), *_NARROW_STAGE_TIMES)
_SPLITS = (1, 2, 4)
_REDUCE_TIME = 1.0
_SEGMENT_TIME = 0.5  # To begin another segment.
_DECODE_SEGMENT_TIME = 0.11
WEIGHT_BYTES_PER_MICROSECOND = 2.9e6  # For the whole GPU.
_SUM_BYTES_PER_MICROSECOND = 15e3  # From one block to the others of its cluster.
# A cluster stays within one GPC. On an H100, clusters of four reach 120 of the 132 multiprocessors.
_REACH_OF_FOUR = 0.91


def candidates(segments: int | None) -> list[Schedule]:
    """The candidates for that order of summation, or with None for any."""
    blocks = _BLOCKS if segments is None else _TREE_BLOCKS
    return [
        Schedule(*block, splits, segments or splits)
        for block in blocks
        for splits in _SPLITS
        if segments is None or splits <= segments
    ]


def decode_candidates(segments: int | None) -> list[Schedule]:
    """The candidates that keep the order of summation that decode always has."""
    return [Schedule(*block, 1, segments or SEGMENTS) for block in _DECODE_STAGE_TIMES]


def microseconds(gpu: Gpu, tokens: int, rows: int, columns: int, schedule: Schedule) -> float:
    splits = schedule.splits
    blocks = schedule.work(tokens, rows)
    at_once = int(gpu.multiprocessors * (_REACH_OF_FOUR if splits == 4 else 1))
    # Blocks that run together and differ only in their tokens share the weight through L2.
    readers = min(blocks, at_once) / ceil_div(tokens, schedule.tokens)
    read_time = readers * schedule.row_tiles * TILE_BYTES / WEIGHT_BYTES_PER_MICROSECOND
    stage_time = max(_STAGE_TIMES[schedule.tokens, schedule.row_tiles], read_time)
    stages = ceil_div(columns, splits * TILE_COLUMNS)
    sent = 4 * schedule.tokens * schedule.row_tiles * TILE_ROWS * (1 - 1 / splits)
    reduce_time = _REDUCE_TIME + sent / _SUM_BYTES_PER_MICROSECOND if sent else 0
    later_segments = schedule.segments // splits - 1
    is_decode = schedule.tokens == MAX_DECODE_TOKENS
    reduce_time += later_segments * (_DECODE_SEGMENT_TIME if is_decode else _SEGMENT_TIME)
    return ceil_div(blocks, at_once) * (stages * stage_time + reduce_time)


@functools.lru_cache(maxsize=1 << 14)
def choose(gpu: Gpu, tokens: int, rows: int, columns: int, segments: int | None) -> Schedule:
    cost = functools.partial(microseconds, gpu, tokens, rows, columns)

    def is_eligible(schedule: Schedule) -> bool:
        block = schedule.tokens, schedule.row_tiles
        is_tall_tree = segments is not None and block == _TALL_TREE_BLOCK
        return tokens <= schedule.tokens or not (is_tall_tree or block in _NARROW_STAGE_TIMES)

    if tokens <= MAX_DECODE_TOKENS:
        return min(decode_candidates(segments), key=cost)
    return min(filter(is_eligible, candidates(segments)), key=cost)
