"""csrc/moe/experts_sum.cu, the weighted sum over a token's experts."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.moe.expert_operands import Routing, routing_fields
from kernel_routes.kernels.operands import pointers
from kernel_routes.tiles import ceil_div

_THREADS = 128
_WORD_VALUES = 8
_FIELDS = ("weights", "rows", "out")


class Arguments(ctypes.Structure):
    _fields_ = (("routing", Routing), *pointers(*_FIELDS), ("row_words", c_int), ("scale", c_float))


def kernel_spec(dtype: torch.dtype) -> KernelSpec:
    macros = {"FP16": dtype == torch.float16, "THREADS": _THREADS}
    return KernelSpec("experts_sum", tuple(macros.items()), _THREADS, 0)


def prepare(device: int, routing: Routing, out: Tensor, scale: float) -> Callable[..., None]:
    """The result takes the routing's addresses, and those of the weights, the rows and out."""
    arguments = Arguments(routing, row_words=out.shape[1] // _WORD_VALUES, scale=scale)
    grid = len(out), ceil_div(arguments.row_words, _THREADS)
    fields = *routing_fields(), *_FIELDS
    return launch.prepare(kernel_spec(out.dtype), device, grid, arguments, *fields)
