"""Softmax routing whose choice and weights do not depend on the batch, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.kernels import logits as rows
from kernel_routes.kernels.moe import experts_route
from kernel_routes.kernels.moe.experts_route import MOST_CHOICES, MOST_EXPERTS
from kernel_routes.ops import gradients, library


def unsupported_reason(experts: int, top_k: int) -> str | None:
    if experts > MOST_EXPERTS:
        return f"there must be at most {MOST_EXPERTS} experts, not {experts}"
    if not 1 <= top_k <= min(experts, MOST_CHOICES):
        return f"top_k must be from 1 to {min(experts, MOST_CHOICES)}, not {top_k}"
    return None


def outputs(logits: Tensor, top_k: int, renormalize: bool) -> list[Tensor]:
    rows.check(logits)
    if reason := unsupported_reason(logits.shape[1], top_k):
        raise ValueError(f"These tokens cannot be routed: {reason}.")
    shape = logits.shape[0], top_k
    return [logits.new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.int32)]


def _prepare(_: list[Tensor], logits: Tensor, top_k: int, renormalize: bool) -> library.Fill:
    return experts_route.prepare(devices.index_of(logits), logits, top_k, renormalize)


_OP = library.prepared_op("deterministic_routing", outputs, _prepare)


class _Routing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        weights, ids = _OP(logits, top_k, renormalize)
        ctx.save_for_backward(logits, weights, ids)
        ctx.renormalize = renormalize
        ctx.mark_non_differentiable(ids)
        return weights, ids

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        logits, weights, ids = ctx.saved_tensors
        blank = torch.zeros_like(logits, dtype=torch.float32)
        if ctx.renormalize:
            probabilities = blank.scatter(1, ids.long(), weights)
        else:
            probabilities = logits.float().softmax(1)
        weighted = blank.scatter(1, ids.long(), gradient * weights)
        of_logits = weighted - probabilities * weighted.sum(1, keepdim=True)
        return of_logits.to(logits.dtype), None, None


def deterministic_routing(
    logits: Tensor, top_k: int, renormalize: bool = True
) -> tuple[Tensor, Tensor]:
    """FP32 weights and int32 ids of each row's `top_k` experts, best first.

    Of two equal logits, the lower expert wins. The weights are a softmax over the chosen experts,
    or without `renormalize` over all.
    """
    route = _OP if gradients.is_inference(logits) else _Routing.apply
    weights, ids = route(logits, top_k, bool(renormalize))
    return weights, ids
