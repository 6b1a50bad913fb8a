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
) -> Callable[..., Tensor]:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    # For an id of -1, vLLM adds a row that it never wrote. Only such a batch pays for the mask.
    is_padded = bool((topk_ids < 0).any())

    def run(x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if is_padded:
            weights, ids = weights * (ids >= 0), ids.clamp(min=0)
        out: Tensor = fused_experts(*dense(x, w13, w2, weights, ids))
        return out

    return run
