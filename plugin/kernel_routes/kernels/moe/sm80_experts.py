"""csrc/moe/sm80_experts.cu, for experts that see many tokens on GPUs other than Hopper."""

from collections.abc import Callable

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.gemm import sm80_core
from kernel_routes.kernels.gemm.sm80_core import Block
from kernel_routes.kernels.moe.expert_operands import Projection, Routing, gemm_fields


def kernel_spec(block: Block, projection: Projection) -> KernelSpec:
    """A warp has two row tiles: one of each half."""
    return sm80_core.kernel_spec("sm80_experts", block, projection.kind, projection.macros())


def prepare(
    device: int, projection: Projection, routing: Routing, most_runs: int, block: Block
) -> Callable[..., None]:
    """The result takes an address for each of `gemm_fields`. The slots must be sorted."""
    grid = most_runs * projection.blocks_of_a_run(block.rows // 2), 1
    spec = kernel_spec(block, projection)
    arguments = projection.arguments(routing)
    return launch.prepare(spec, device, grid, arguments, *gemm_fields())
