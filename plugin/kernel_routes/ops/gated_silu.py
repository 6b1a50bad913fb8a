"""silu(gate) * up and its gradients. A value's bits never depend on its place in the tensor."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.formats.stored import DTYPES
from kernel_routes.ops import library
from kernel_routes.tiles import ceil_div

_THREADS, _VALUES = 128, 8


class Arguments(ctypes.Structure):
    _fields_ = (("inputs", c_void_p * 3), ("outputs", c_void_p * 3), ("count", c_int64))


@functools.cache
def kernel_spec(dtype: torch.dtype, *, backward: bool) -> KernelSpec:
    macros = {
        "FP16": dtype == torch.float16,
        "BACKWARD": backward,
        "THREADS": _THREADS,
        "VALUES": _VALUES,
    }
    return KernelSpec("gated_silu", tuple(macros.items()), _THREADS, 0)


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    out = outputs[0]
    addresses = (tuple(t.data_ptr() for t in tensors) for tensors in (inputs, outputs))
    kernel = load_kernel(kernel_spec(out.dtype, backward=len(outputs) > 1), out.get_device())
    grid = ceil_div(out.numel(), _THREADS * _VALUES), 1
    kernel.launch(grid, Arguments(*addresses, out.numel()))


def cpu_sigmoid(x: Tensor) -> Tensor:
    """In FP32. Torch's vector and scalar loops differ in the last bit, which float64 can spare."""
    return x.double().sigmoid().float()


def _on_cpu(gate: Tensor, up: Tensor, gradient: Tensor | None) -> list[Tensor]:
    sigmoid, wide_gate = cpu_sigmoid(gate), gate.float()
    silu = (wide_gate * sigmoid).to(gate.dtype)
    if gradient is None:
        return [silu * up]
    slope = sigmoid * (1 + wide_gate * (1 - sigmoid))
    return [silu * up, (gradient.float() * up * slope).to(gate.dtype), gradient * silu]


def _outputs(gate: Tensor, up: Tensor, gradient: Tensor | None) -> list[Tensor]:
    kinds = {(t.shape, t.dtype, t.device) for t in (gate, up, gradient) if t is not None}
    if len(kinds) > 1 or gate.dtype not in DTYPES:
        raise ValueError("The operands must share a shape, a device and a 16-bit type.")
    return [gate.new_empty(gate.shape) for _ in range(1 if gradient is None else 3)]


def _gated_silu(gate: Tensor, up: Tensor, gradient: Tensor | None) -> list[Tensor]:
    outputs = _outputs(gate, up, gradient)
    if not gate.is_cuda:
        return [*map(Tensor.copy_, outputs, _on_cpu(gate, up, gradient))]
    if gate.numel():
        dense = [t.contiguous() for t in (gate, up, gradient) if t is not None]
        launch([t.clone() if t.data_ptr() % 16 else t for t in dense], outputs)
    return outputs


_OP = library.register("gated_silu", _gated_silu, _outputs)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    out: Tensor = _OP(gate, up, None)[0]
    return out


def gated_silu_backward(gate: Tensor, up: Tensor, gradient: Tensor) -> list[Tensor]:
    """The output again, which saves keeping it, and the gradients of `gate` and `up`."""
    outputs: list[Tensor] = _OP(gate, up, gradient)
    return outputs
