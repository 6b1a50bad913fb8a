"""Chooses a schedule for packed weights on Hopper, past decode. Times are in microseconds.

The time of `sm90_prefill_gemm` is that of its busiest block. `sm90_packed_gemm` takes the batches
for which it is estimated to be faster: it has narrower blocks, and joins K within a cluster.
The constants are fitted to an H200, whose multiprocessors are an H100's.
"""

import bisect
import functools

from kernel_routes.formats.packed import TILE_BYTES
from kernel_routes.kernels.gemm import sm90_packed_gemm, sm90_schedules
from kernel_routes.kernels.gemm.sm90_pipeline import ROW_TILES
from kernel_routes.kernels.gemm.sm90_prefill_gemm import Schedule
from kernel_routes.kernels.gemm.sm90_stream_k import LARGEST_TEAM, Cut
from kernel_routes.tiles import Gpu, ceil_div

_WIDTHS = range(96, 257, 8)
_TREE_WIDTHS = range(80, 161, 8)  # A tree's sums leave registers for no more.
_MOST_NARROW_TREE_TOKENS = 128  # As in the kernel. A wider tile has more of its sums in memory.

# A stage of a narrow tile is bound by decoding, and that of a wide one by the tensor cores.
_DECODE_TIME = 0.185
_NARROW_TIME_PER_TOKEN = 0.00178
_WIDE_TIME_PER_TOKEN = 0.00289
_TILE_TIME = 0.1
_STORE_TIME_PER_TOKEN = 0.0026
_SEGMENT_TIME_PER_TOKEN = 0.0015
_WIDE_SEGMENT_TIME_PER_TOKEN = 0.0053
_JOIN_TIME = 2.8
_SAVE_TIME_PER_TOKEN = 0.0145
_ADD_TIME_PER_TOKEN = 0.009  # For each other piece.
# Under stream-K, teams are all at different places in K, so the whole of x must stay in L2.
_MOST_STREAMED_BYTES = 24 << 20

_LEAST_TOKENS = 80  # The other kernel takes every smaller batch.
_MOST_OTHER_TOKENS = 512  # It takes no larger one.
# On a wider batch, it is ahead only by a cluster's join, or by taller tiles in one wave.
_MOST_CLOSE_TOKENS = 128
_OTHER_SCALE = 1.1  # Its estimates only rank its own schedules. This turns them into times.

# A batch is estimated as the next of these sizes, so preloading them finds every schedule.
BATCHES = (
    *range(48, 128, 16),
    *range(128, 256, 8),
    *range(256, 1024, 16),
    *range(1024, 8192 + 1, 64),
)


def candidates(segments: int | None) -> list[Schedule]:
    """The candidates for that order of summation, or with None for any."""
    if segments is None:
        cuts: tuple[Cut, ...] = Cut.NONE, Cut.LAST_WAVE, Cut.TWO_WAVES
        return [Schedule(width, 1, cut) for width in _WIDTHS for cut in cuts]
    if segments == 1:
        return [Schedule(width) for width in _WIDTHS]
    cuts = Cut.NONE, Cut.HALVES
    return [Schedule(width, segments, cut) for width in _TREE_WIDTHS for cut in cuts]


def microseconds(gpu: Gpu, tokens: int, rows: int, columns: int, schedule: Schedule) -> float:
    width = schedule.tokens
    shares = schedule.shares(gpu, tokens, rows, columns)
    # Blocks that run together and differ only in their tokens share the weight through L2.
    readers = shares.blocks / ceil_div(tokens, width)
    read_time = readers * ROW_TILES * TILE_BYTES / sm90_schedules.WEIGHT_BYTES_PER_MICROSECOND
    narrow_time = _DECODE_TIME + width * _NARROW_TIME_PER_TOKEN
    stage_time = max(narrow_time, width * _WIDE_TIME_PER_TOKEN, read_time)
    tile_time = shares.stages * stage_time + _TILE_TIME + width * _STORE_TIME_PER_TOKEN
    is_narrow = width <= _MOST_NARROW_TREE_TOKENS
    segment_time = _SEGMENT_TIME_PER_TOKEN if is_narrow else _WIDE_SEGMENT_TIME_PER_TOKEN
    tile_time += (schedule.segments - 1) * width * segment_time
    time = ceil_div(shares.whole_tiles, shares.blocks) * tile_time
    if shares.cut_tiles:
        others = ceil_div(shares.stages, shares.share) - (shares.stages % shares.share == 0)
        time += tile_time * shares.share / shares.stages
        time += _JOIN_TIME + width * (_SAVE_TIME_PER_TOKEN + others * _ADD_TIME_PER_TOKEN)
    return time


def _keeps_to_l2(tokens: int, columns: int, schedule: Schedule) -> bool:
    """Otherwise stream-K reads its operands from memory many times, and can be twice as slow."""
    if schedule.cut in (Cut.NONE, Cut.HALVES):
        return True
    has_teams = ceil_div(tokens, schedule.tokens) <= LARGEST_TEAM
    return has_teams and 2 * tokens * columns <= _MOST_STREAMED_BYTES


def serves(rows: int, columns: int, segments: int | None) -> bool:
    """Whether `sm90_prefill_gemm` can take this weight, at any batch size."""
    return Schedule(_WIDTHS[0], segments or 1).takes(rows, columns)


def choose(
    gpu: Gpu, tokens: int, rows: int, columns: int, segments: int | None
) -> Schedule | sm90_packed_gemm.Schedule:
    estimated = BATCHES[min(bisect.bisect_left(BATCHES, tokens), len(BATCHES) - 1)]
    if not serves(rows, columns, segments):
        return sm90_schedules.choose(gpu, estimated, rows, columns, segments)
    if tokens > estimated:  # With so many waves, the last one no longer matters.
        return max(candidates(segments), key=lambda each: each.tokens)
    return _fastest(gpu, estimated, rows, columns, segments)


@functools.lru_cache(maxsize=1 << 14)
def _fastest(
    gpu: Gpu, tokens: int, rows: int, columns: int, segments: int | None
) -> Schedule | sm90_packed_gemm.Schedule:
    sizes = gpu, tokens, rows, columns
    times: dict[Schedule | sm90_packed_gemm.Schedule, float] = {}
    if tokens <= _MOST_OTHER_TOKENS:
        other = sm90_schedules.choose(*sizes, segments)
        if tokens < _LEAST_TOKENS:
            return other
        is_taller = other.row_tiles > ROW_TILES and other.work(tokens, rows) <= gpu.multiprocessors
        if tokens <= _MOST_CLOSE_TOKENS or other.splits > 1 or is_taller:
            times[other] = _OTHER_SCALE * sm90_schedules.microseconds(*sizes, other)
    for schedule in candidates(segments):
        if schedule.takes(rows, columns) and _keeps_to_l2(tokens, columns, schedule):
            times[schedule] = microseconds(*sizes, schedule)
    return min(times, key=times.__getitem__)
