"""csrc/moe/experts_tree.cu, the sum over a token's experts in the order that ranks can share."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int

import torch

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels.moe.expert_operands import Experts, Routing, routing_fields
from kernel_routes.kernels.operands import pointers
from kernel_routes.tiles import ceil_div

MOST_CHOICES = LANES
_THREADS = 128
_WORD_VALUES = 8
_FIELDS = ("weights", "rows", "out")


class Arguments(ctypes.Structure):
    _fields_ = (
        ("routing", Routing),
        *pointers(*_FIELDS),
        *((name, c_int) for name in ("row_words", "segments", "out_is_fp32")),
        ("scale", c_float),
    )


def kernel_spec(dtype: torch.dtype) -> KernelSpec:
    macros = ("FP16", dtype == torch.float16), ("THREADS", _THREADS)
    return KernelSpec("experts_tree", macros, _THREADS, 0)


def prepare(device: int, routing: Routing, call: Experts) -> Callable[..., None]:
    """The result takes the same addresses as that of experts_sum."""
    words = call.x.shape[1] // _WORD_VALUES
    arguments = Arguments(routing, None, None, None, words, call.segments, call.fp32, call.scale)
    spec = kernel_spec(call.x.dtype)
    grid = len(call.x), ceil_div(words, _THREADS)
    return launch.prepare(spec, device, grid, arguments, *routing_fields(), *_FIELDS)
