"""csrc/norm/act_and_mul.cu."""

import ctypes
import enum
from collections.abc import Callable
from ctypes import c_int, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.rows import CHUNK_VALUES, Layout, Rows
from kernel_routes.tiles import ceil_div

_THREADS = 128


class Activation(enum.Enum):
    """The activations that a GEMM's epilogue can apply."""

    SILU = enum.auto()
    GELU_TANH = enum.auto()


class Arguments(ctypes.Structure):
    _fields_ = (
        ("x", Rows),
        ("gradient", Rows),
        ("out", c_void_p),
        ("columns", c_int),
    )


def kernel_spec(
    dtype: torch.dtype, *, gelu_tanh: bool, backward: bool = False, aligned: bool = True
) -> KernelSpec:
    macros = {"FP16": dtype == torch.float16, "GELU_TANH": gelu_tanh, "BACKWARD": backward}
    layout = {"ALIGNED": aligned, "THREADS": _THREADS}
    return KernelSpec("act_and_mul", (*macros.items(), *layout.items()), _THREADS, 0)


def prepare(
    device: int, x: Tensor, gelu_tanh: bool, gradient: Tensor | None
) -> Callable[..., None]:
    """The result takes the output, and then the same arguments."""
    x_layout = Layout(x)
    gradient_layout = Layout(x if gradient is None else gradient)
    columns = x.shape[-1] // 2
    aligned = x_layout.is_aligned and gradient_layout.is_aligned and columns % CHUNK_VALUES == 0
    spec = kernel_spec(x.dtype, gelu_tanh=gelu_tanh, backward=gradient is not None, aligned=aligned)
    arguments = Arguments(x_layout.rows, gradient_layout.rows, None, columns)
    grid = x_layout.count * ceil_div(columns, _THREADS * CHUNK_VALUES), 1
    run = launch.prepare(spec, device, grid, arguments, "out", "x.data", "gradient.data")

    def fill(out: Tensor, x: Tensor, _: bool, gradient: Tensor | None) -> None:
        x = x_layout.readable(x)
        if gradient is None:
            return run(out.data_ptr(), x.data_ptr())
        gradient = gradient_layout.readable(gradient)
        run(out.data_ptr(), x.data_ptr(), gradient.data_ptr())

    return fill
