"""RMSNorm with its residual add. A row's bits depend on nothing but the row."""

import math
from typing import Any, overload

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.kernels.norm import rms_norm as kernel
from kernel_routes.kernels.norm import rms_norm_backward as backward_kernel
from kernel_routes.kernels.operands import check_input, check_operand
from kernel_routes.ops import gradients, library


def _outputs(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, zero_centered: bool
) -> list[Tensor]:
    check_input(x)
    if x.shape[-1] > kernel.MOST_COLUMNS:
        raise ValueError(f"A row may have {kernel.MOST_COLUMNS:,} values, not {x.shape[-1]:,}.")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {eps}.")
    check_operand("weight", weight, x.shape[-1:], x)
    if residual is not None:
        check_operand("residual", residual, x.shape, x)
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


def _prepare(outs: list[Tensor], x: Tensor, *arguments: Any) -> library.Fill:
    device = devices.index_of(x)
    return kernel.fill_on_cpu if device is None else kernel.prepare(device, x, *arguments)


inference = library.prepared_op("rms_norm", _outputs, _prepare)
plan = library.planner(_outputs, _prepare)


def _gradient_outputs(
    x: Tensor, weight: Tensor, of_out: Tensor, of_sum: Tensor | None, eps: float, centered: bool
) -> list[Tensor]:
    check_operand("the gradient", of_out, x.shape, x)
    if of_sum is not None:
        check_operand("the sum's gradient", of_sum, x.shape, x)
    return [*_outputs(x, weight, eps, None, centered), weight.new_empty(weight.shape)]


def _prepare_gradients(_: list[Tensor], *arguments: Any) -> library.Fill:
    example = backward_kernel.Operands(*arguments)
    device = devices.index_of(example.x)
    fill: backward_kernel.Fill = backward_kernel.fill_by_torch
    has_kernel = example.x.numel() > 0 and len(example.weight) <= backward_kernel.MOST_COLUMNS
    if device is not None and has_kernel:
        fill = backward_kernel.prepare(device, example)
    return lambda outs, *operands: fill(outs, backward_kernel.Operands(*operands))


_gradients = library.prepared_op("rms_norm_backward", _gradient_outputs, _prepare_gradients)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, centered: bool
    ) -> tuple[Tensor, ...]:
        outs = inference(x, weight, eps, residual, centered)
        ctx.eps = eps
        ctx.centered = centered
        ctx.save_for_backward(x if residual is None else outs[1], weight)
        return tuple(outs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_out: Tensor, *of_sum: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        passing = of_sum[0] if of_sum else None
        of_x, of_weight = _gradients(x, weight, of_out, passing, ctx.eps, ctx.centered)
        return of_x, of_weight, None, of_x if of_sum else None, None


@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: None = None, *, zero_centered: bool = False
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor, *, zero_centered: bool = False
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    *,
    zero_centered: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """x / sqrt(mean(x ** 2) + eps) * weight over the last dimension, in FP32 and rounded once.

    With a residual it returns the norm of `x + residual` and that sum, with the bits that adding
    first would give. `zero_centered` multiplies by 1 + weight, as Gemma does. The operands are
    left as they are, and may be views such as [tokens, heads, head] of a wider tensor.
    """
    if gradients.is_inference(x, weight, residual):
        outs = inference(x, weight, eps, residual, zero_centered)
    else:
        x = gradients.autocast(x)
        weight = gradients.autocast(weight)
        residual = None if residual is None else gradients.autocast(residual)
        # Dynamo fails on a symbolic float that two autograd functions are the first to read.
        outs = _Norm.apply(x, weight, float(eps), residual, zero_centered)
    out: Tensor = outs[0]
    return out if residual is None else (out, outs[1])
