"""csrc/gemm/reduce_partials.cu, the top of the tree."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_int64
from typing import Any

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.operands import address_of, allocator, pointers
from kernel_routes.tiles import ceil_div

Fill = Callable[[Tensor, Any, Tensor | None, Tensor], None]  # x, the weight, the bias, out.
_THREADS = 256
_VALUES = 4


class Arguments(ctypes.Structure):
    _fields_ = (
        *pointers("parts", "bias", "out"),
        ("count", c_int64),
        ("columns", c_int),
        ("out_is_fp32", c_int),
    )


def kernel_spec(parts: int, *, fp16: bool) -> KernelSpec:
    macros = {"FP16": fp16, "PARTS": parts, "THREADS": _THREADS, "VALUES": _VALUES}
    return KernelSpec("reduce_partials", tuple(macros.items()), _THREADS, 0)


def prepare(
    device: int, parts: Tensor, out: Tensor, dtype: torch.dtype
) -> Callable[[Tensor, Tensor | None, Tensor], None]:
    """The result takes the dense parts, the bias and out. `dtype` is the 16-bit type."""
    arguments = Arguments(None, None, None, out.numel(), out.shape[-1], out.dtype == torch.float32)
    spec = kernel_spec(len(parts), fp16=dtype == torch.float16)
    grid = ceil_div(out.numel(), _THREADS * _VALUES), 1
    run = launch.prepare(spec, device, grid, arguments, "parts", "bias", "out")
    return lambda parts, bias, out: run(parts.data_ptr(), address_of(bias), out.data_ptr())


def after(multiply: Fill, device: int, parts: Tensor, out: Tensor, dtype: torch.dtype) -> Fill:
    """A split-K GEMM: `multiply` fills a tensor like `parts`, which is then reduced."""
    reduce = prepare(device, parts, out, dtype)
    allocate = allocator(parts)

    def fill(x: Tensor, weight: Any, bias: Tensor | None, out: Tensor) -> None:
        (parts,) = allocate(out)
        multiply(x, weight, None, parts)
        reduce(parts, bias, out)

    return fill
