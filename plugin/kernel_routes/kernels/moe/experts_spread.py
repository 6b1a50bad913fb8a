"""csrc/moe/experts_spread.cu, which gives each slot a copy of its token's activations."""

import ctypes
from collections.abc import Callable

from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels import operands
from kernel_routes.kernels.moe.expert_operands import Routing, routing_fields
from kernel_routes.tiles import ceil_div

_THREADS = 256
_WORD_VALUES = 8
SPEC = KernelSpec("experts_spread", (("THREADS", _THREADS),), _THREADS, 0)


class Arguments(ctypes.Structure):
    _fields_ = (("routing", Routing), ("x", operands.Matrix), *operands.pointers("rows"))


def prepare(device: int, routing: Routing, x: Tensor) -> Callable[..., None]:
    """The result takes the routing's addresses, and those of x and the rows."""
    grid = len(x), ceil_div(x.shape[1], _THREADS * _WORD_VALUES)
    arguments = Arguments(routing, operands.matrix(x))
    return launch.prepare(SPEC, device, grid, arguments, *routing_fields(), "x.data", "rows")
