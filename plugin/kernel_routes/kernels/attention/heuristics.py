"""Chooses top-k's schedule and paged attention's blocks. Nothing here compiles or launches."""

from dataclasses import dataclass

from kernel_routes.kernels.attention import topk
from kernel_routes.tiles import HOPPER, Gpu, ceil_div

MIN_ATTENTION_ARCH = 80
_BLACKWELL = 100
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
    order: AttentionOrder
    row_tiles: int  # Of 8 rows of queries each.
    warps: int
    stages: int
    max_resident: int  # On one multiprocessor.

    def shared_bytes(self, packed: bool) -> int:
        """The size of paged_attention.cu's SharedMemory."""
        head_size, step_tokens = self.order.head_size, self.order.step_tokens
        tiles = step_tokens // 16
        token_bytes = (3 if packed else 4) * head_size + 16
        stages = self.stages * step_tokens * token_bytes
        planes = packed * step_tokens * (head_size + 48) + 16 * tiles
        row_bytes = (2 * head_size + 16) + 2 * step_tokens + 4 * min(self.warps, tiles)
        return stages + planes + 8 * self.row_tiles * row_bytes

    def resident_blocks(self, gpu: Gpu, packed: bool) -> int:
        available = gpu.shared_bytes + _RESERVED_SHARED_BYTES
        fitting = available // (self.shared_bytes(packed) + _RESERVED_SHARED_BYTES)
        return min(fitting, self.max_resident)

    def launch_shared_bytes(self, gpu: Gpu, packed: bool) -> int:
        """Enough that no further block fits. Shares are equal, so a crowded SM would end last."""
        available = gpu.shared_bytes + _RESERVED_SHARED_BYTES
        excluding = available // (self.resident_blocks(gpu, packed) + 1)
        return max(self.shared_bytes(packed), excluding)


def choose_attention_block(gpu: Gpu, head_size: int, rows: int) -> AttentionBlock:
    """`rows` is a sequence's query tokens times the query heads of one KV head."""
    row_tiles = 1 if rows <= 8 else 2 if rows <= 16 else 4
    if head_size == 256 and gpu.arch >= _BLACKWELL:
        row_tiles = min(row_tiles, 2)  # Four would spill there.
    order = ATTENTION_ORDERS[head_size]
    if head_size == 64:
        return AttentionBlock(order, row_tiles, warps=2, stages=2, max_resident=4)
    return AttentionBlock(order, row_tiles, warps=4, stages=2, max_resident=2)
