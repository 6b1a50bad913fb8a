"""Chooses top-k's schedule and paged attention's blocks. Nothing here compiles or launches."""

from dataclasses import dataclass, replace

from kernel_routes.kernels.attention import topk
from kernel_routes.tiles import HOPPER, Gpu, ceil_div

MIN_ATTENTION_ARCH = 80
_BLACKWELL = 100
_MAX_THREADS = 512  # Of paged attention, so that each has 128 registers.
_RESERVED_SHARED_BYTES = 1024  # What CUDA keeps for each block.


def choose_topk_schedule(gpu: Gpu, rows: int, columns: int) -> topk.Schedule:
    """Goes by the width, since the rows' lengths are known only on the device."""
    one_block = topk.Schedule()
    if gpu.arch < HOPPER or columns <= one_block.threads * one_block.values:
        return one_block
    for cluster in (8, 4, 2):
        if rows * cluster <= 2 * gpu.multiprocessors:
            return topk.Schedule(cluster)
    return one_block


def topk_schedules(gpu: Gpu) -> set[topk.Schedule]:
    """Every schedule that any batch gets."""
    return {choose_topk_schedule(gpu, 2**i, columns) for i in range(10) for columns in (1, 2**20)}


@dataclass(frozen=True)
class AttentionOrder:
    """The sizes of csrc/attention/softmax.cuh. Unlike a block's shape, they decide the bits."""

    head_size: int
    step_tokens: int
    shortest_span: int
    span_growth_start: int

    def span_length(self, position: int) -> int:
        length = self.shortest_span
        rest = position // self.span_growth_start
        while rest:
            length *= 2
            rest //= 4
        return length

    def max_spans(self, max_length: int, max_query_length: int, window: int) -> int:
        """The most that one sequence's queries can see."""
        spans = 0
        position = 0
        while position < max_length:
            position += self.span_length(min(position, window - 1))
            spans += 1
        return min(spans, ceil_div(window + max_query_length, self.shortest_span) + 1)


ATTENTION_ORDERS = {
    64: AttentionOrder(64, step_tokens=64, shortest_span=128, span_growth_start=1024),
    128: AttentionOrder(128, step_tokens=64, shortest_span=128, span_growth_start=1024),
    256: AttentionOrder(256, step_tokens=32, shortest_span=64, span_growth_start=1024),
}


@dataclass(frozen=True)
class AttentionBlock:
    """The pipeline of csrc/attention/paged_attention.cu. A multiprocessor runs one."""

    order: AttentionOrder
    row_tiles: int  # Of 8 rows of queries each.
    scorer_row_tiles: int  # How many of them one warp holds.
    scorer_teams: int
    accumulators: int
    stages: int

    @property
    def threads(self) -> int:
        team_warps = self.order.step_tokens // 16 * self.row_tiles // self.scorer_row_tiles
        loaders, weighers = self.stages, self.row_tiles
        return 32 * (loaders + self.scorer_teams * team_warps + weighers + self.accumulators)

    def stage_bytes(self, packed: bool) -> int:
        """The size of paged_pipeline.cuh's stages."""
        head_size, step_tokens = self.order.head_size, self.order.step_tokens
        token_bytes = 4 * head_size + (64 if packed else 16)
        row_bytes = 4 * step_tokens + 16
        return self.stages * (step_tokens * token_bytes + 8 * self.row_tiles * row_bytes + 128)

    def launch_shared_bytes(self, gpu: Gpu, packed: bool) -> int:
        """With paged_accumulator.cuh's merged sums, if they fit."""
        needed = self.stage_bytes(packed)
        sums_bytes = 32 * self.row_tiles * (self.order.head_size + 16 * self.accumulators)
        if needed + sums_bytes <= gpu.shared_bytes:
            needed += sums_bytes
        # Blocks have equal shares, so a multiprocessor that took two would end last.
        return max(needed, (gpu.shared_bytes + _RESERVED_SHARED_BYTES) // 2)


def choose_attention_block(gpu: Gpu, head_size: int, rows: int, *, packed: bool) -> AttentionBlock:
    """`rows` is a sequence's query tokens times the query heads of one KV head."""
    row_tiles = 1 if rows <= 8 else 2 if rows <= 16 else 4
    if gpu.arch >= _BLACKWELL:
        four_would_spill = head_size != 128 or not packed
    else:
        four_would_spill = head_size == 256 and not packed
    if four_would_spill:
        row_tiles = min(row_tiles, 2)
    scorer_row_tiles = min(row_tiles, 512 // head_size)  # That is 64 registers.
    block = AttentionBlock(
        ATTENTION_ORDERS[head_size],
        row_tiles,
        scorer_row_tiles,
        scorer_teams=2 if head_size == 256 and scorer_row_tiles == row_tiles else 1,
        accumulators=min(head_size // 32, 4),
        stages={64: 8, 128: 5, 256: 4}[head_size],
    )
    while block.stage_bytes(packed=True) > gpu.shared_bytes or block.threads > _MAX_THREADS:
        block = replace(block, stages=block.stages - block.scorer_teams)
    return block
