"""Gated activations of rows that hold gate and then up, as a merged projection gives them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.kernels.norm import act_and_mul as kernel
from kernel_routes.kernels.operands import check_input, check_operand
from kernel_routes.ops import gated_silu, gradients, library


def _output(x: Tensor, gelu_tanh: bool, gradient: Tensor | None) -> Tensor:
    """The activated result or, if that result's gradient is given, the gradient of x."""
    check_input(x)
    if x.shape[-1] % 2:
        raise ValueError(f"x holds gate and then up, so its width must be even, not {x.shape[-1]}.")
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    if gradient is not None:
        check_operand("gradient", gradient, shape, x)
    return x.new_empty(shape if gradient is None else x.shape)


def _fill_on_cpu(out: Tensor, x: Tensor, gelu_tanh: bool, gradient: Tensor | None) -> None:
    gate, up = x.chunk(2, dim=-1)
    activated, *of_halves = gated_silu.on_cpu(gate, up, gradient, gelu_tanh=gelu_tanh)
    out.copy_(torch.cat(of_halves, dim=-1) if of_halves else activated)


def _prepare(out: Tensor, x: Tensor, gelu_tanh: bool, gradient: Tensor | None) -> library.Fill:
    device = devices.index_of(x)
    return _fill_on_cpu if device is None else kernel.prepare(device, x, gelu_tanh, gradient)


inference = library.prepared_op("act_and_mul", _output, _prepare)
plan = library.planner(_output, _prepare)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gelu_tanh: bool) -> Any:
        ctx.gelu_tanh = gelu_tanh
        ctx.save_for_backward(x)
        return inference(x, gelu_tanh, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return inference(*ctx.saved_tensors, ctx.gelu_tanh, gradient), None


def _act_and_mul(x: Tensor, gelu_tanh: bool) -> Tensor:
    out: Tensor
    if gradients.is_inference(x):
        out = inference(x, gelu_tanh, None)
    else:
        out = _Activation.apply(gradients.autocast(x), gelu_tanh)
    return out


def silu_and_mul(x: Tensor) -> Tensor:
    """silu(gate) * up, for the halves of the last dimension. It rounds where Transformers does."""
    return _act_and_mul(x, False)


def gelu_tanh_and_mul(x: Tensor) -> Tensor:
    """`silu_and_mul` with GELU's tanh approximation, as in Gemma."""
    return _act_and_mul(x, True)
