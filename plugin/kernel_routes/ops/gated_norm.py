"""The RMSNorm that ends a gated delta net. A row's bits depend on nothing but the row."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.kernels.norm import gated_rms_norm as kernel
from kernel_routes.kernels.operands import check_input, check_operand
from kernel_routes.ops import gradients, library


def _outputs(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    check_input(x)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}.")
    check_operand("gate", gate, x.shape, x)
    check_operand("weight", weight, x.shape[-1:], x)
    return x.new_empty(x.shape)


def _prepare(_: Tensor, x: Tensor, *arguments: Any) -> library.Fill:
    device = devices.index_of(x)
    return kernel.fill_on_cpu if device is None else kernel.prepare(device, x, *arguments)


_OP = library.prepared_op("gated_rms_norm", _outputs, _prepare)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gate, weight)
        out: Tensor = _OP(x, gate, weight, eps)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        operands = [each.detach().float().requires_grad_() for each in ctx.saved_tensors]
        x, gate, weight = operands
        with torch.enable_grad():
            normed = torch.nn.functional.rms_norm(x, weight.shape, weight, ctx.eps)
            out = normed * torch.nn.functional.silu(gate)
        found = torch.autograd.grad(out, operands, of_out.float())
        return *(each.to(of_out.dtype) for each in found), None


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x ** 2) + eps) * weight * silu(gate), in FP32 and rounded once.

    x and gate may be views of a wider tensor. A GPU needs rows of 128.
    """
    out: Tensor
    if gradients.is_inference(x, gate, weight):
        out = _OP(x, gate, weight, eps)
    else:
        out = _GatedNorm.apply(*map(gradients.autocast, (x, gate, weight)), float(eps))
    return out
