"""Experts whose sum keeps its bits in any batch and on any number of ranks, with autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.kernels.gemm import summation
from kernel_routes.kernels.moe.expert_operands import Activation, Experts, local_ids
from kernel_routes.kernels.operands import Weight
from kernel_routes.ops import experts, gradients
from kernel_routes.ops.gated_silu import gated_silu_backward
from kernel_routes.tiles import SEGMENTS


def _gradients(call: Experts, gradient: Tensor) -> tuple[Tensor, ...]:
    """The gradients of x, w13, w2 and the router's weights. The first GEMM is run again."""
    assert isinstance(call.w13, Tensor)
    assert isinstance(call.w2, Tensor)
    ids = local_ids(call)
    count = len(call.w2)
    # Sorted by expert. Slots that have none come last, where grouped GEMMs write nothing.
    owners, slots = ids.where(ids >= 0, count).flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(count, device=ids.device), right=True).int()
    tokens = slots // ids.shape[1]
    rows = slots.argsort().view(ids.shape)  # Where each slot is in the sorted order.
    x = call.x[tokens]
    of_out = gradient[tokens]
    weights = call.topk_weights.flatten()[slots, None].float() * call.scale

    gate, up = torch._grouped_mm(x, call.w13.mT, ends).chunk(2, dim=1)
    of_inner = torch._grouped_mm(of_out, call.w2, ends)
    inner, *of_halves = gated_silu_backward(gate, up, (of_inner * weights).to(x.dtype))
    of_weights = (of_inner.float() * inner).sum(1)[rows].where(ids >= 0, 0) * call.scale
    of_w2 = torch._grouped_mm(of_out.T, (inner * weights).to(x.dtype), ends)
    del gate, up, of_inner, inner, of_out
    of_first = torch.cat(of_halves, dim=1)
    of_w13 = torch._grouped_mm(of_first.T, x, ends)
    del x, of_halves
    of_slots = torch._grouped_mm(of_first, call.w13, ends)[rows]
    of_x = of_slots.masked_fill_(ids[..., None] < 0, 0).sum(1)
    return of_x, of_w13, of_w2, of_weights.to(call.topk_weights.dtype)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: dict[str, Any], *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        return experts.run(Experts(*tensors, **settings))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call = Experts(*ctx.saved_tensors, **ctx.settings)
        if len(gradient) == 0:
            zeros = [torch.zeros_like(tensor) for tensor in ctx.saved_tensors[:4]]
            return None, *zeros, None, None
        with torch.autocast(gradient.device.type, enabled=False):
            return None, *_gradients(call, gradient.to(call.x.dtype)), None, None


def deterministic_experts(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    *,
    shards: int | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`fused_experts`, summed in an order that depends on neither the slots' order nor the ranks.

    With `shards`, even 1, the weights hold one of that many equal, consecutive ranges of the
    experts, and the result is an FP32 partial sum for `deterministic_all_reduce`. There are
    gradients for plain weights, with the default activation and no biases.
    """
    summation.check_shards(1 if shards is None else shards)
    settings: dict[str, Any] = {
        "activation": Activation.of(activation, alpha, beta, limit),
        "scale": float(scale),
        "segments": SEGMENTS // (shards or 1),
        "fp32": shards is not None,
    }
    plain = [w for w in (w13, w2) if isinstance(w, Tensor)]
    if torch._C._is_any_autocast_enabled():
        x = gradients.autocast(x)
        w13, w2 = (gradients.autocast(w) if isinstance(w, Tensor) else w for w in (w13, w2))
    tensors = x, w13, w2, topk_weights, topk_ids, expert_map
    if not gradients.is_wanted(x, *plain, topk_weights, w13_bias, w2_bias):
        return experts.run(Experts(*tensors, w13_bias, w2_bias, **settings))
    has_bias = w13_bias is not None or w2_bias is not None
    if len(plain) < 2 or has_bias or settings["activation"] != Activation():
        raise ValueError(
            "Only plain weights with the default activation and no biases have a gradient. "
            "For inference, call this under torch.no_grad()."
        )
    out: Tensor = _Experts.apply(settings, *tensors)
    return out
