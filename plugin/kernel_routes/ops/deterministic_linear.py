"""A linear layer whose rows keep their bits in any batch and under any sharding, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.formats.packed import PackedWeight
from kernel_routes.ops import product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shards: int, fp32: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product.products(x, [weight], bias, shards=shards, fp32=fp32)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient, wanted = gradient.to(x.dtype), ctx.needs_input_grad
        return (
            product.products(gradient, [weight.T])[0] if wanted[0] else None,
            product.weight_gradient(gradient, x, weight) if wanted[1] else None,
            product.bias_gradient(gradient) if wanted[2] else None,
            None,
            None,
        )


def deterministic_linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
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
    if not isinstance(weight, Tensor | PackedWeight):
        raise TypeError(f"weight must be a tensor or a packed one, not a {type(weight).__name__}.")
    x = product.autocast(x)
    bias = None if bias is None else product.autocast(bias)
    if out_dtype not in (None, torch.float32, x.dtype):
        raise TypeError(f"out_dtype must be float32 or {x.dtype}, as x is; not {out_dtype}.")
    if shards is not None and (bias is not None or out_dtype == x.dtype):
        raise ValueError(
            "A shard gives an FP32 partial sum. The bias and the rounding follow the sum over "
            "shards: give them to deterministic_all_reduce."
        )
    fp32 = shards is not None or out_dtype == torch.float32
    shards = 1 if shards is None else shards
    if isinstance(weight, PackedWeight):
        return product.products(x, [weight], bias, shards=shards, fp32=fp32)[0]
    out: Tensor = _Linear.apply(x, product.autocast(weight), bias, shards, fp32)
    return out
