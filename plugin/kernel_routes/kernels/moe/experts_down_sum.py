"""csrc/moe/experts_down_sum.cu, the second GEMM and the weighted sum of a few tokens."""

import ctypes
import dataclasses
from collections.abc import Callable

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm.decode_gemm import core_macros
from kernel_routes.kernels.moe.expert_operands import ExpertGemm, Projection, Routing, gemm_fields
from kernel_routes.tiles import TOKEN_COUNTS, Gpu, Tile, ceil_div

MOST_CHOICES = 16  # Each has a warp, which a tile's `segments` count.
_SHARE_BYTES = 8


class Arguments(ctypes.Structure):
    _fields_ = (
        ("gemm", ExpertGemm),
        *operands.pointers("weights"),
        ("scale", ctypes.c_float),
    )


def tile_for(gpu: Gpu, top_k: int, columns: int) -> Tile:
    """Short rows take a short ring, which leaves room to start beside the first GEMM."""
    tile = Tile(1, TOKEN_COUNTS[0], 1, segments=top_k)
    fitting = (gpu.shared_bytes - top_k * _SHARE_BYTES) // tile.shared_bytes
    return dataclasses.replace(tile, stages=min(fitting, 8 if columns >= 2048 else 4))


def kernel_spec(tile: Tile, projection: Projection) -> KernelSpec:
    macros, reader = operands.reader_of(projection.kind)
    macros |= core_macros(tile, projection.x.dtype, aligned=True) | projection.macros()
    sizes = tile.segments * LANES, tile.shared_bytes + tile.segments * _SHARE_BYTES
    return KernelSpec("experts_down_sum", tuple(macros.items()), *sizes, reader=reader)


def prepare(
    device: int, projection: Projection, routing: Routing, tile: Tile, scale: float
) -> Callable[..., None]:
    """The result takes an address for each of `gemm_fields`, and that of the weights."""
    grid = ceil_div(projection.outputs, tile.rows), routing.slots // routing.top_k
    arguments = Arguments(projection.arguments(routing), scale=scale)
    fields = *gemm_fields("gemm."), "weights"
    return launch.prepare(kernel_spec(tile, projection), device, grid, arguments, *fields)
