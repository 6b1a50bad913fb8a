"""A linear layer whose rows keep their bits in any batch and under any sharding, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.gemm import summation
from kernel_routes.ops import gradients
from kernel_routes.ops.linear import gemms
from kernel_routes.tiles import SEGMENTS


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, segments: int, fp32: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return gemms(x, [weight], bias, [fp32], segments)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient = gradient.to(x.dtype)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        of_x = gemms(gradient, [weight.T])[0] if wants_x else None
        of_weight = gradients.weight_gradient(gradient, x, weight) if wants_weight else None
        of_bias = gradients.bias_gradient(gradient) if wants_bias else None
        return of_x, of_weight, of_bias, None, None


def deterministic_linear(
    x: Tensor,
    weight: Tensor | StoredWeight,
    bias: Tensor | None = None,
    *,
    shards: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x @ weight.T + bias in BF16 or FP16, summed in FP32 and rounded once.

    `weight` is [out, in], or the transposed view of an [in, out] one. With `shards`, even 1, the
    operands hold one of that many equal parts of `in`, and the result is an FP32 partial sum for
    `deterministic_all_reduce`, which also takes the bias. A packed weight gives the same bits, and
    no gradient.
    """
    plain = weight if isinstance(weight, Tensor) else None
    is_inference = gradients.is_inference(x, plain, bias)
    if not is_inference:
        x = gradients.autocast(x)
        bias = None if bias is None else gradients.autocast(bias)
    if out_dtype not in (None, torch.float32, x.dtype):
        raise TypeError(f"out_dtype must be float32 or {x.dtype}, as x is; not {out_dtype}.")
    if shards is not None and (bias is not None or out_dtype == x.dtype):
        raise ValueError(
            "A shard gives an FP32 partial sum. The bias and the rounding follow the sum over "
            "shards: give them to deterministic_all_reduce."
        )
    fp32 = shards is not None or out_dtype == torch.float32
    segments = SEGMENTS
    if shards is not None and x.ndim > 0:
        segments = summation.segments_of_shard(x.shape[-1], shards)
    if plain is None or is_inference:
        return gemms(x, [weight], bias, [fp32], segments)[0]
    out: Tensor = _Linear.apply(x, gradients.autocast(plain), bias, segments, fp32)
    return out
