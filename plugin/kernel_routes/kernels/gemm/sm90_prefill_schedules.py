"""Chooses a schedule for packed weights on Hopper, past decode. Times are microseconds on an H100.

The time of `sm90_prefill_gemm` is that of its busiest block. `sm90_packed_gemm` takes the batches
for which it is estimated to be faster: it has narrower blocks, and joins K within a cluster.
"""

import bisect
import functools

from kernel_routes.formats.packed import TILE_BYTES
from kernel_routes.kernels.gemm import sm90_packed_gemm, sm90_schedules
from kernel_routes.kernels.gemm.sm90_pipeline import ROW_TILES
from kernel_routes.kernels.gemm.sm90_prefill_gemm import Schedule
from kernel_routes.kernels.gemm.sm90_stream_k import LARGEST_TEAM, Cut
from kernel_routes.tiles import Gpu, ceil_div

_WIDTHS = range(128, 257, 16)
# A tree's sums leave registers for no more, and for fewer beside an activation.
_TREE_WIDTHS = range(96, 161, 16)
_ACTIVATED_TREE_WIDTHS = range(96, 129, 16)

# A stage of a narrow tile is bound by decoding, and that of a wide one by the tensor cores.
_DECODE_TIME = 0.145
_NARROW_TIME_PER_TOKEN = 0.0021
_WIDE_TIME_PER_TOKEN = 0.0028
_PADDING_TIME_PER_TOKEN = 0.0033  # A last tile that overhangs x is slower than a full one.
_STORE_TIME_PER_TOKEN = 0.011
_SEGMENT_TIME_PER_TOKEN = 0.0048
_JOIN_TIME = 3.6
_SAVE_TIME_PER_TOKEN = 0.021
_ADD_TIME_PER_TOKEN = 0.01  # For each other piece.
# Under stream-K, teams are all at different places in K, so the whole of x must stay in L2.
_MOST_STREAMED_BYTES = 24 << 20

# The other kernel takes every smaller batch: in the fastest order, and in the tree's.
_LEAST_TOKENS = 129
_LEAST_TREE_TOKENS = 80
_MOST_OTHER_TOKENS = 512  # It takes no larger one.
# Its estimates only rank its own schedules. These turn them into times.
_OTHER_SCALE = 1.1
_OTHER_TREE_SCALE = 1.16

# A batch is estimated as the next of these sizes, so preloading them finds every schedule.
BATCHES = (*range(48, 1024, 16), *range(1024, 8192 + 1, 64))


def candidates(segments: int | None, *, activated: bool = False) -> list[Schedule]:
    """The candidates for that order of summation, or with None for any."""
    if segments is None:
        cuts = Cut.NONE, Cut.LAST_WAVE, Cut.TWO_WAVES
        return [Schedule(width, 1, cut) for width in _WIDTHS for cut in cuts]
    if segments == 1:
        return [Schedule(width) for width in _WIDTHS]
    widths = _ACTIVATED_TREE_WIDTHS if activated else _TREE_WIDTHS
    return [Schedule(width, segments, cut) for width in widths for cut in (Cut.NONE, Cut.HALVES)]


def microseconds(gpu: Gpu, tokens: int, rows: int, columns: int, schedule: Schedule) -> float:
    width = schedule.tokens
    shares = schedule.shares(gpu, tokens, rows, columns)
    # Blocks that run together and differ only in their tokens share the weight through L2.
    readers = shares.blocks / ceil_div(tokens, width)
    read_time = readers * ROW_TILES * TILE_BYTES / sm90_schedules.WEIGHT_BYTES_PER_MICROSECOND
    padding = -tokens % width
    token_time = max(width * _NARROW_TIME_PER_TOKEN, padding * _PADDING_TIME_PER_TOKEN)
    narrow_time = _DECODE_TIME + token_time
    stage_time = max(narrow_time, width * _WIDE_TIME_PER_TOKEN, read_time)
    tile_time = shares.stages * stage_time + width * _STORE_TIME_PER_TOKEN
    tile_time += (schedule.segments - 1) * width * _SEGMENT_TIME_PER_TOKEN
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
    gpu: Gpu, tokens: int, rows: int, columns: int, segments: int | None, *, activated: bool = False
) -> Schedule | sm90_packed_gemm.Schedule:
    estimated = BATCHES[min(bisect.bisect_left(BATCHES, tokens), len(BATCHES) - 1)]
    if not serves(rows, columns, segments):
        return sm90_schedules.choose(gpu, estimated, rows, columns, segments)
    if tokens > estimated:  # With so many waves, the last one no longer matters.
        return max(candidates(segments, activated=activated), key=lambda each: each.tokens)
    return _fastest(gpu, estimated, rows, columns, segments, activated)


@functools.lru_cache(maxsize=1 << 14)
def _fastest(
    gpu: Gpu, tokens: int, rows: int, columns: int, segments: int | None, activated: bool
) -> Schedule | sm90_packed_gemm.Schedule:
    sizes = gpu, tokens, rows, columns
    times: dict[Schedule | sm90_packed_gemm.Schedule, float] = {}
    if tokens <= _MOST_OTHER_TOKENS:
        other = sm90_schedules.choose(*sizes, segments)
        if tokens < (_LEAST_TOKENS if segments is None else _LEAST_TREE_TOKENS):
            return other
        # On a wider batch, it is ahead only by a cluster's join, or by taller tiles in one wave.
        is_taller = other.row_tiles > ROW_TILES and other.work(tokens, rows) <= gpu.multiprocessors
        if tokens <= _WIDTHS[0] or other.splits > 1 or is_taller:
            scale = _OTHER_SCALE if segments is None else _OTHER_TREE_SCALE
            times[other] = scale * sm90_schedules.microseconds(*sizes, other)
    for schedule in candidates(segments, activated=activated):
        if schedule.takes(rows, columns) and _keeps_to_l2(tokens, columns, schedule):
            times[schedule] = microseconds(*sizes, schedule)
    return min(times, key=times.__getitem__)
