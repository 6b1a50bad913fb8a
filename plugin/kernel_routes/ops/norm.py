"""RMSNorm with its residual add. A row's bits depend on nothing but the row."""

import math
from typing import Any, overload

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.kernels.norm import rms_norm as kernel
from kernel_routes.kernels.operands import as_rows, check_input, check_operand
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
        wants_x, wants_weight, _, wants_residual, _ = ctx.needs_input_grad
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = torch.rsqrt(norms * norms / x.shape[-1] + ctx.eps)
        normed = x * scale
        of_weight = as_rows(of_out * normed).sum(0).to(x.dtype) if wants_weight else None
        of_x = None
        if wants_x or wants_residual:
            of_normed = of_out * (weight.float() + 1 if ctx.centered else weight.float())
            along = (of_normed * normed).mean(-1, keepdim=True)
            of_x = sum(of_sum, torch.addcmul(of_normed, normed, -along) * scale).to(x.dtype)
        return of_x if wants_x else None, of_weight, None, of_x if wants_residual else None, None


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
