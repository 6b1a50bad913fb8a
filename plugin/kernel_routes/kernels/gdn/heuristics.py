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

    @property
    def block_columns(self) -> int:
        return self.warps * WARP_GROUPS * self.columns


class DecodeBlock(NamedTuple):
    warps: int
    columns: int
    min_blocks: int  # That must fit on a multiprocessor, which limits the registers.

    @property
    def block_columns(self) -> int:
        return self.warps * WARP_GROUPS * self.columns


PREFILL = Block(warps=4, columns=2, chunk=24, stages=2, unroll=8)
FEW_HEADS = Block(warps=4, columns=1, chunk=24, stages=2, unroll=8)
BLOCKS = (PREFILL, FEW_HEADS)
DECODE = DecodeBlock(warps=4, columns=1, min_blocks=8)


def choose(gpu: Gpu, value_heads: int) -> Block:
    """The host does not know the lengths, so a prefill is cut for one long sequence."""
    narrow_blocks = value_heads * HEAD_SIZE // FEW_HEADS.block_columns
    return FEW_HEADS if narrow_blocks <= gpu.multiprocessors else PREFILL
