"""csrc/gemm/decode_gemm_activated.cu, with an MLP's gated activation in its epilogue."""

import ctypes
from collections.abc import Callable
from ctypes import c_int
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import decode_gemm
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.tiles import Tile, ceil_div


class Arguments(ctypes.Structure):
    _fields_ = (
        ("x", operands.Matrix),
        ("weight", operands.StoredMatrix),
        *operands.pointers("bias", "out"),
        ("outputs", c_int),
    )


class Block(NamedTuple):
    tile: Tile
    # A cluster of two blocks takes the gate and up. Otherwise one block takes both, and its tile
    # has an even number of row tiles.
    paired: bool = False

    @property
    def rows(self) -> int:
        """The gate rows and up rows that meet in one inbox in shared memory."""
        return self.tile.rows * (1 + self.paired)


def kernel_spec(
    block: Block, dtype: torch.dtype, kind: type[StoredWeight], activation: Activation
) -> KernelSpec:
    tile = block.tile
    macros, reader = operands.reader_of(kind)
    macros |= decode_gemm.core_macros(tile, dtype, aligned=True)
    macros |= {"GELU_TANH": activation is Activation.GELU_TANH, "PAIRED": block.paired}
    macros |= {"BLOCKS": tile.resident_blocks}
    sizes = tile.segments * LANES, tile.shared_bytes + 2 * tile.tokens * block.rows
    return KernelSpec("decode_gemm_activated", tuple(macros.items()), *sizes, reader=reader)


def prepare(
    device: int, x: Tensor, weight: StoredWeight, block: Block, activation: Activation
) -> Callable[[Tensor, StoredWeight, Tensor | None, Tensor], None]:
    """x is an aligned matrix that the tile holds, and the gate has whole row tiles."""
    rows = weight.shape[0]
    arguments = Arguments(operands.matrix(x), operands.stored_matrix(weight), outputs=rows // 2)
    spec = kernel_spec(block, x.dtype, type(weight), activation)
    grid = ceil_div(rows, block.rows) * (1 + block.paired), 1
    fields = "x.data", "weight.header", "weight.bytes", "bias", "out"
    run = launch.prepare(spec, device, grid, arguments, *fields)

    def fill(x: Tensor, weight: StoredWeight, bias: Tensor | None, out: Tensor) -> None:
        data = weight.data
        run(x.data_ptr(), data.data_ptr(), data.numel(), operands.address_of(bias), out.data_ptr())

    return fill
