"""How the recurrence is cut into blocks. No choice here changes a bit."""

from typing import NamedTuple

from kernel_routes.tiles import Gpu

HEAD_SIZE = 128
WARP_GROUPS = 4  # Of eight lanes, which share their columns of the state.


class Block(NamedTuple):
    warps: int
    columns: int  # Of the state, in each lane.
    chunk: int  # The tokens that are fetched together.
    stages: int
    unroll: int
    min_blocks: int  # That must fit on a multiprocessor, which limits the registers.

    @property
    def block_columns(self) -> int:
        return self.warps * WARP_GROUPS * self.columns


DECODE = Block(warps=4, columns=2, chunk=1, stages=2, unroll=1, min_blocks=4)
PREFILL = Block(warps=4, columns=2, chunk=16, stages=2, unroll=4, min_blocks=1)
BLOCKS = (DECODE, PREFILL)


def choose(gpu: Gpu, tokens: int, sequences: int, value_heads: int) -> Block:
    return DECODE if tokens <= sequences else PREFILL
