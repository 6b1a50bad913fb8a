"""Finds vLLM's layers of experts, and hooks the method that runs them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from kernel_routes.engines import subclasses
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.kernels.moe.expert_operands import Activation
from kernel_routes.layers.moe import reasons, vllm_backend
from kernel_routes.layers.moe.layer import ExpertLayer, find

MODULE = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
METHOD = f"{MODULE}:UnquantizedFusedMoEMethod"
_STEP_LIMIT = 7.0


def activation_of(config: Any) -> Activation | None:
    """As vLLM's Triton experts read these settings: only some activations take a limit."""
    limit = math.inf if config.swiglu_limit is None else config.swiglu_limit
    alpha = 1.0 if config.swiglu_alpha is None else config.swiglu_alpha
    return {
        "silu": Activation(limit=limit),
        "gelu": Activation("gelu"),
        "gelu_tanh": Activation("gelu_tanh"),
        "swigluoai_uninterleave": Activation("silu", alpha, config.swiglu_beta or 0.0, limit),
        "swiglustep": Activation("silu_then_clamp", limit=config.swiglu_limit or _STEP_LIMIT),
    }.get(config.activation.value)


def config_unsupported_reason(config: Any) -> str | None:
    parallel = config.moe_parallel_config
    # Their dispatch and combine run inside vLLM's kernel object, which the hook bypasses.
    moves_tokens = max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1
    return reasons.first(
        {
            reasons.LORA: config.is_lora_enabled,
            reasons.EPLB: parallel.enable_eplb,
            "data, context or sequence parallelism sends tokens between ranks": moves_tokens,
            f"--moe-backend is {config.moe_backend}": config.moe_backend not in ("auto", "triton"),
            reasons.UNGATED: not config.is_act_and_mul,
            f"its activation is {config.activation.value}": activation_of(config) is None,
        }
    )


def sizes(config: Any) -> tuple[int, int, int]:
    """The number of local experts, the hidden width, and the inner width without padding."""
    return config.num_local_experts, config.hidden_dim, vllm_backend.unpadded_inner(config)


def _apply(
    original: Callable[..., Tensor],
    method: Any,
    layer: Any,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    served = find(layer)
    if served is None:
        return original(method, layer, x, topk_weights, topk_ids, *args, **kwargs)
    return served(x, topk_weights, topk_ids)


APPLY = Hook(f"{METHOD}.apply", _apply, ("layer", "x", "topk_weights", "topk_ids"))


def layer_unsupported_reason(module: Any, method: Any) -> str | None:
    """Needs only the layer's method, so it works before the layer has weights."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod

    config = module.moe_config
    if config.is_lora_enabled:  # LoRA replaces the method, so it comes first.
        return reasons.LORA
    if type(method) is not UnquantizedFusedMoEMethod:
        return f"it has a method of its own, {type(method).__name__}"
    if reason := subclasses.unsupported_reason(type(module), RoutedExperts):
        return reason
    if reason := config_unsupported_reason(config):
        return reason
    if module.apply_router_weight_on_input:
        return reasons.WEIGHTED_INPUT
    if getattr(config, "use_deferred_moe_finalize", False):
        return reasons.SUMMED_BY_THE_MODEL
    return None


def modules(loaded: LoadedModel) -> Iterator[tuple[str, Any]]:
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    for name, module in loaded.model.named_modules():
        if isinstance(module, RoutedExperts):
            yield name, module


def describe(
    name: str, module: Any, kernel_unsupported_reason: Callable[..., str | None]
) -> ExpertLayer:
    config = module.moe_config
    if reason := layer_unsupported_reason(module, module.quant_method):
        return ExpertLayer(name, module, reason)
    w2 = module.w2_weight
    activation = activation_of(config)
    assert activation is not None
    reason = kernel_unsupported_reason(w2.device, w2.dtype, *sizes(config))
    tensors = {"expert_map": "expert_map"}
    if config.has_bias:
        tensors |= {"w13_bias": "w13_bias", "w2_bias": "w2_bias"}
    return ExpertLayer(name, module, reason, module.top_k, activation, tensors=tensors)


def backend_unsupported_reason(module: Any) -> str | None:
    backend = module.quant_method.unquantized_backend
    if backend.name == "TRITON":
        return None
    return f"{backend.value} has its own layout of the weights"


def find_layers(
    loaded: LoadedModel, kernel_unsupported_reason: Callable[..., str | None]
) -> Iterator[ExpertLayer]:
    """For a route that leaves each layer on the backend that it has."""
    for name, module in modules(loaded):
        layer = describe(name, module, kernel_unsupported_reason)
        reason = layer.unsupported_reason or backend_unsupported_reason(module)
        yield replace(layer, unsupported_reason=reason)
