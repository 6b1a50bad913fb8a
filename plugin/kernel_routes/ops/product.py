"""x @ weight.T + bias at any batch size and layout, always in the one order of summation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernel_routes.formats.packed import PackedWeight
from kernel_routes.formats.stored import DTYPES
from kernel_routes.ops import (
    gemm_cuda,
    join,
    library,
    linear_cuda,
    packed_gpu,
    packed_product,
    projection,
    summation,
)
from kernel_routes.ops.projection import Projection
from kernel_routes.tiles import MAX_DECODE_TOKENS


def autocast(operand: Tensor) -> Tensor:
    """Under autocast, an operand as torch's own linear would take it."""
    kind = operand.device.type
    if (
        operand.dtype in (*DTYPES, torch.float32)
        and kind != "meta"
        and torch.is_autocast_enabled(kind)
    ):
        return operand.to(torch.get_autocast_dtype(kind))
    return operand


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _plan(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, segments: int, fp32: bool
) -> list[Projection]:
    summation.check_shards(segments)
    return [projection.plan(x, weight, bias, fp32=fp32, any_strides=True) for weight in weights]


def _fill_on_gpu(
    x: Tensor, weights: Sequence[Tensor], plans: list[Projection], segments: int
) -> None:
    device = x.get_device()
    gemm_cuda.require_support(device)
    is_decode = len(x) <= MAX_DECODE_TOKENS and len(weights) <= linear_cuda.MOST_PROJECTIONS
    if is_decode and all(operand.stride(1) == 1 for operand in (x, *weights)):
        linear_cuda.launch(x, plans, linear_cuda.tile_for(device, len(x), weights, segments))
    else:
        for planned in plans:
            gemm_cuda.launch(x, planned, segments)


def _products(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, segments: int, fp32: bool
) -> list[Tensor]:
    plans = _plan(x, weights, bias, segments, fp32)
    x = as_rows(x)
    if len(x) and x.is_cuda:
        _fill_on_gpu(x, weights, plans, segments)
    elif len(x):
        for planned in plans:
            projection.fill_on_cpu(x, planned, segments)
    return [planned.out for planned in plans]


_OP = library.register("products", _products, lambda *a: [planned.out for planned in _plan(*a)])


def products(
    x: Tensor,
    weights: Sequence[Tensor | PackedWeight],
    bias: Tensor | None = None,
    *,
    shards: int = 1,
    fp32: bool = False,
) -> list[Tensor]:
    """One for each weight. With `shards`, the operands hold one of that many equal parts of K."""
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension.")
    segments = summation.segments_of_shard(x.shape[-1], shards)
    if isinstance(weights[0], PackedWeight):
        return [packed_product.product(x, packed, bias, segments, fp32) for packed in weights]  # type: ignore[arg-type]
    outputs: list[Tensor] = _OP(x, list(weights), bias, segments, fp32)
    return outputs


def sum_over_tokens(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right, in one ascending walk: no rank holds a subtree of the tokens."""
    left, right = as_rows(left), as_rows(right)
    if len(left) == 0:
        return left.new_zeros((left.shape[1], right.shape[1]))
    out: Tensor = _OP(left.T, [right.T], None, 1, False)[0]
    return out


def weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Laid out as the weight is, so that autograd keeps it with no copy."""
    if weight.stride(0) == 1 and weight.stride(1) != 1:
        return sum_over_tokens(x, gradient).T
    return sum_over_tokens(gradient, x)


def bias_gradient(gradient: Tensor) -> Tensor:
    return sum_over_tokens(gradient.new_ones((*gradient.shape[:-1], 1)), gradient)[0]


def preload(weight: Tensor | PackedWeight, shards: int = 1, *, fp32: bool = False) -> None:
    """Compiles what any batch on this weight will need, so that no request waits for it."""
    if weight.device.type != "cuda":
        return
    segments = summation.segments_of_shard(weight.shape[1], shards)
    if isinstance(weight, PackedWeight):
        packed_gpu.preload(weight, segments, fp32=fp32)
    else:
        linear_cuda.preload([weight], MAX_DECODE_TOKENS, segments)
        gemm_cuda.preload(weight, segments, fp32=fp32)
    for parts in summation.SHARD_COUNTS:
        join.preload(parts, weight.dtype, weight.device.index)
