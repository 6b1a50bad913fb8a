"""The blocks of csrc/gemm/sm80_core.cuh, which the kernels for many tokens share from sm_80 on."""

from typing import NamedTuple

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import operands
from kernel_routes.tiles import TILE_COLUMNS, TILE_ROWS


class Block(NamedTuple):
    """A block's size never changes a bit. Those in use fit 99 KiB, the least from sm_80 on."""

    warps: int
    row_tiles: int  # Of each warp.
    tokens: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.tokens}x{self.stages}, {self.warps} warps"

    @property
    def rows(self) -> int:
        return self.warps * self.row_tiles * TILE_ROWS

    @property
    def sums(self) -> int:
        """The FP32 accumulators of each thread."""
        return self.row_tiles * TILE_ROWS * self.tokens // LANES

    @property
    def shared_bytes(self) -> int:
        return (self.stages * self.rows + (self.stages + 1) * self.tokens) * TILE_COLUMNS * 2


# Two of each fit an A100's multiprocessor, where one multiplies while the other waits.
FOR_64_TOKENS = Block(warps=4, row_tiles=2, tokens=64, stages=3)
FOR_128_TOKENS = Block(warps=4, row_tiles=2, tokens=128, stages=2)


def kernel_spec(
    name: str, block: Block, kind: type[StoredWeight] | None, own_macros: dict[str, int]
) -> KernelSpec:
    macros, reader = operands.reader_of(kind)
    macros |= {field.upper(): size for field, size in block._asdict().items()} | own_macros
    sizes = block.warps * LANES, block.shared_bytes
    return KernelSpec(name, tuple(macros.items()), *sizes, reader=reader)
