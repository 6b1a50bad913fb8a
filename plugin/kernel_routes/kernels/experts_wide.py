"""csrc/experts_wide.cu, for experts that see many tokens on GPUs other than Hopper."""

from collections.abc import Callable

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels import wide_core
from kernel_routes.kernels.expert_operands import Projection, Routing, product_fields
from kernel_routes.kernels.wide_core import Block


def kernel_spec(block: Block, projection: Projection) -> KernelSpec:
    """A warp has two row tiles: one of each half."""
    return wide_core.kernel_spec("experts_wide", block, projection.kind, projection.macros())


def prepare(
    device: int, projection: Projection, routing: Routing, most_runs: int, block: Block
) -> Callable[..., None]:
    """The result takes an address for each of `product_fields`. The slots must be sorted."""
    grid = most_runs * projection.blocks_of_a_run(block.rows // 2), 1
    spec, arguments = kernel_spec(block, projection), projection.arguments(routing)
    return launch.prepare(spec, device, grid, arguments, *product_fields())
