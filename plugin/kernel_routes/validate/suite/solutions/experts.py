"""A mixture of gated experts."""

from collections.abc import Callable

from torch import Tensor

from kernel_routes import ops
from kernel_routes.validate.suite.solutions.operands import dense


def packed(x: Tensor, w13: Tensor, w2: Tensor, *_: Tensor) -> Callable[..., Tensor]:
    held = ops.pack(w13), ops.pack(w2)
    return lambda x, _, __, weights, ids: ops.fused_experts(x, *held, weights, ids)


def plain(x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    w13, w2 = dense(w13, w2)
    return ops.fused_experts(x, w13, w2, topk_weights, topk_ids)


def deterministic(
    x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    w13, w2 = dense(w13, w2)
    return ops.deterministic_experts(x, w13, w2, topk_weights, topk_ids)


def vllm_triton(
    x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    out: Tensor = fused_experts(*dense(x, w13, w2, topk_weights, topk_ids))
    return out
