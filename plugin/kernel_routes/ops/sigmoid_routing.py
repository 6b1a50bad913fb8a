"""Grouped, biased sigmoid routing whose bits do not depend on the batch, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.kernels.moe import experts_route_sigmoid as kernel
from kernel_routes.kernels.moe.experts_route_sigmoid import LEAST_TOTAL, MOST_GROUPS, Settings
from kernel_routes.ops import gradients, library, routing

__all__ = ["Settings", "sigmoid_routing", "unsupported_reason"]


def unsupported_reason(experts: int, settings: Settings) -> str | None:
    groups, top_groups = settings.groups, settings.top_groups
    if not 1 <= top_groups <= groups <= MOST_GROUPS:
        return f"it takes {top_groups} of {groups} groups, and may have at most {MOST_GROUPS}"
    if groups > 1 and (experts % groups or experts < 2 * groups):
        return f"{experts} experts are not {groups} equal groups of two or more"
    if settings.top_k > experts // groups * top_groups:
        return f"its best groups hold fewer than {settings.top_k} experts"
    return routing.unsupported_reason(experts, settings.top_k)


def _outputs(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> list[Tensor]:
    outs = routing.outputs(logits, top_k, renormalize)
    if reason := unsupported_reason(logits.shape[1], Settings(top_k, groups, top_groups)):
        raise ValueError(f"These tokens cannot be routed: {reason}.")
    if (bias.dtype, bias.shape, bias.device) != (torch.float32, logits.shape[1:], logits.device):
        raise ValueError("bias must hold a float32 for each expert, on the device of the logits.")
    return outs


def _prepare(_: list[Tensor], logits: Tensor, __: Tensor, *settings: Any) -> library.Fill:
    return kernel.prepare(devices.index_of(logits), logits, Settings(*settings))


_OP = library.prepared_op("sigmoid_routing", _outputs, _prepare)


class _Routing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        weights, ids = _OP(logits, bias, *settings)
        ctx.save_for_backward(logits, ids)
        ctx.settings = settings
        ctx.mark_non_differentiable(ids)
        return weights, ids

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids = ctx.saved_tensors
        scores = logits.gather(1, ids.long()).float().sigmoid()
        of_scores = gradient * ctx.settings.scale
        if ctx.settings.renormalize:
            total = scores.sum(1, keepdim=True) + LEAST_TOTAL
            of_scores = (of_scores - (of_scores * scores).sum(1, keepdim=True) / total) / total
        of_chosen = (of_scores * scores * (1 - scores)).to(logits.dtype)
        return torch.zeros_like(logits).scatter(1, ids.long(), of_chosen), None, None


def sigmoid_routing(logits: Tensor, bias: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """FP32 weights and int32 ids of each row's best experts by sigmoid(logits) + bias, best first.

    They come from the `top_groups` groups whose two best experts have the largest sum. Ties go to
    the lower group or expert. The weights are the sigmoids, perhaps renormalized, times `scale`.
    """
    if gradients.is_wanted(logits):
        weights, ids = _Routing.apply(logits, bias, settings)
    else:
        weights, ids = _OP(logits, bias, *settings)
    return weights, ids
