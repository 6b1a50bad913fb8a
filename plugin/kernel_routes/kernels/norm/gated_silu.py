"""csrc/norm/gated_silu.cu."""

import ctypes
from collections.abc import Callable
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.tiles import ceil_div

_THREADS = 128
_VALUES = 8


class Arguments(ctypes.Structure):
    _fields_ = (("inputs", c_void_p * 3), ("outputs", c_void_p * 3), ("count", c_int64))


def kernel_spec(dtype: torch.dtype, *, backward: bool) -> KernelSpec:
    fp16 = dtype == torch.float16
    macros = {"FP16": fp16, "BACKWARD": backward, "THREADS": _THREADS, "VALUES": _VALUES}
    return KernelSpec("gated_silu", tuple(macros.items()), _THREADS, 0)


def prepare(device: int, gate: Tensor, *, backward: bool) -> Callable[..., None]:
    """The result takes one output and two inputs, or for the backward three of each."""
    spec = kernel_spec(gate.dtype, backward=backward)
    outputs = 3 if backward else 1
    fields = [f"outputs.{i}" for i in range(outputs)] + [f"inputs.{i}" for i in range(3)]
    grid = ceil_div(gate.numel(), _THREADS * _VALUES), 1
    run = launch.prepare(spec, device, grid, Arguments(count=gate.numel()), *fields)

    def fill(*tensors: Tensor) -> None:
        dense = [t.clone() if t.data_ptr() % 16 else t for t in map(Tensor.contiguous, tensors)]
        run(*map(Tensor.data_ptr, dense))

    return fill
