"""csrc/moe/decode_experts.cu, for experts that see few tokens."""

from collections.abc import Callable

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm.decode_gemm import core_macros
from kernel_routes.kernels.moe.expert_operands import Projection, Routing, gemm_fields
from kernel_routes.tiles import Tile

HALVES = 2  # A tile's `segments`: here they count its warps, each of which walks all of K.
MOST_UNSORTED_SLOTS = LANES  # Among so many, a warp finds its run with one vote.


def kernel_spec(tile: Tile, projection: Projection) -> KernelSpec:
    macros, reader = operands.reader_of(projection.kind)
    macros |= core_macros(tile, projection.x.dtype, aligned=True) | projection.macros()
    sizes = HALVES * LANES, tile.shared_bytes + 4 * HALVES * tile.tokens
    return KernelSpec("decode_experts", tuple(macros.items()), *sizes, reader=reader)


def prepare(
    device: int, projection: Projection, routing: Routing, most_runs: int, tile: Tile
) -> Callable[..., None]:
    """The result takes an address for each of `gemm_fields`."""
    grid = most_runs * projection.blocks_of_a_run(tile.rows), 1
    arguments = projection.arguments(routing)
    return launch.prepare(kernel_spec(tile, projection), device, grid, arguments, *gemm_fields())
