"""csrc/norm/gated_rms_norm.cu, and a CPU path with bits of its own."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_uint

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.gemm.summation import padded_tree_sum
from kernel_routes.kernels.operands import pointers
from kernel_routes.kernels.rows import CHUNK_VALUES, Layout, Rows
from kernel_routes.tiles import ceil_div

COLUMNS = 128
_THREADS = 256


class Arguments(ctypes.Structure):
    _fields_ = (
        ("x", Rows),
        ("gate", Rows),
        *pointers("weight", "out"),
        ("rows", c_uint),
        ("eps", c_float),
    )


def kernel_spec(dtype: torch.dtype, *, aligned: bool = True) -> KernelSpec:
    macros = {"FP16": dtype == torch.float16, "ALIGNED": aligned, "THREADS": _THREADS}
    return KernelSpec("gated_rms_norm", tuple(macros.items()), _THREADS, 0)


def prepare(
    device: int, x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> Callable[..., None]:
    """The result takes the output, and then the same arguments."""
    if x.shape[-1] != COLUMNS:
        raise ValueError(f"On a GPU, the gated norm needs rows of {COLUMNS}, not {x.shape[-1]}.")
    x_layout, gate_layout, weight_layout = layouts = [Layout(each) for each in (x, gate, weight)]
    spec = kernel_spec(x.dtype, aligned=all(layout.is_aligned for layout in layouts))
    arguments = Arguments(x_layout.rows, gate_layout.rows, None, None, x_layout.count, eps)
    grid = ceil_div(x.numel(), _THREADS * CHUNK_VALUES), 1
    run = launch.prepare(spec, device, grid, arguments, "x.data", "gate.data", "weight", "out")

    def fill(out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, _: float) -> None:
        x = x_layout.readable(x)
        gate = gate_layout.readable(gate)
        weight = weight_layout.readable(weight)
        run(x.data_ptr(), gate.data_ptr(), weight.data_ptr(), out.data_ptr())

    return fill


def fill_on_cpu(out: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> None:
    rows = x.float()
    squares = padded_tree_sum((rows * rows).movedim(-1, 0))
    # Through float64, since the last bit in FP32 depends on a value's place in its tensor.
    scale = (squares / x.shape[-1] + eps).double().rsqrt().float()
    silu = torch.nn.functional.silu(gate.double()).float()
    out.copy_(rows * scale[..., None] * weight.float() * silu)
