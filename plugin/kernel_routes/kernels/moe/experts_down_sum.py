"""csrc/moe/experts_down_sum.cu, the second GEMM and the weighted sum of a few tokens."""

import ctypes
from collections.abc import Callable

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm.decode_gemm import core_macros
from kernel_routes.kernels.moe.expert_operands import ExpertGemm, Projection, Routing, gemm_fields
from kernel_routes.tiles import Tile, ceil_div

MOST_CHOICES = 16  # Each has a warp, which a tile's `segments` count.
SHARE_BYTES = 8


class Arguments(ctypes.Structure):
    _fields_ = (
        ("gemm", ExpertGemm),
        *operands.pointers("weights"),
        ("scale", ctypes.c_float),
    )


def kernel_spec(tile: Tile, projection: Projection) -> KernelSpec:
    macros, reader = operands.reader_of(projection.kind)
    macros |= core_macros(tile, projection.x.dtype, aligned=True) | projection.macros()
    sizes = tile.segments * LANES, tile.shared_bytes + tile.segments * SHARE_BYTES
    return KernelSpec("experts_down_sum", tuple(macros.items()), *sizes, reader=reader)


def prepare(
    device: int, projection: Projection, routing: Routing, tile: Tile, scale: float
) -> Callable[..., None]:
    """The result takes an address for each of `gemm_fields`, and that of the weights."""
    grid = ceil_div(projection.outputs, tile.rows), routing.slots // routing.top_k
    arguments = Arguments(projection.arguments(routing), scale=scale)
    fields = *gemm_fields("gemm."), "weights"
    return launch.prepare(kernel_spec(tile, projection), device, grid, arguments, *fields)
