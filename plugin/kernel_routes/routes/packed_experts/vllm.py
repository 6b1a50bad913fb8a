"""packed-experts in vLLM."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines import session, subclasses
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.kernels.moe.expert_operands import Activation
from kernel_routes.layers.moe import vllm_backend
from kernel_routes.layers.moe.layer import ExpertLayer, find
from kernel_routes.routes.packed_experts import model
from kernel_routes.weights import freed_tensor, loading

_MODULE = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
_METHOD = f"{_MODULE}:UnquantizedFusedMoEMethod"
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
    # Their dispatch and combine are inside the kernel object that the route goes round.
    moves_tokens = max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1
    return model.first_reason(
        {
            model.LORA: config.is_lora_enabled,
            model.EPLB: parallel.enable_eplb,
            "data, context or sequence parallelism sends tokens between ranks": moves_tokens,
            f"--moe-backend is {config.moe_backend}": config.moe_backend not in ("auto", "triton"),
            model.UNGATED: not config.is_act_and_mul,
            f"its activation is {config.activation.value}": activation_of(config) is None,
        }
    )


def sizes(config: Any) -> tuple[int, int, int]:
    """Without any backend's padding."""
    return config.num_local_experts, config.hidden_dim, vllm_backend.unpadded_inner(config)


def _replace_parameter(
    original: Callable[..., None], layer: Any, param_name: str, new_tensor: Any, **kwargs: Any
) -> None:
    """Triton's backend hands back the weight that it got. A new parameter would be an alias."""
    if new_tensor is not getattr(layer, param_name, None) or not freed_tensor.values_of(new_tensor):
        original(layer, param_name, new_tensor, **kwargs)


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
    if (served := find(layer)) is None:
        return original(method, layer, x, topk_weights, topk_ids, *args, **kwargs)
    return served(x, topk_weights, topk_ids)


APPLY = Hook(f"{_METHOD}.apply", _apply, ("layer", "x", "topk_weights", "topk_ids"))
HOOKS = (
    Hook(f"{_MODULE}:replace_parameter", _replace_parameter, ("layer", "param_name", "new_tensor")),
    Hook(f"{_METHOD}.create_weights", model.create_weights, ("layer",)),
    APPLY,
)


def layer_unsupported_reason(module: Any, method: Any) -> str | None:
    """What can be told as soon as the layer has its method, before it has weights."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod

    config = module.moe_config
    if config.is_lora_enabled:  # It replaces the method.
        return model.LORA
    if type(method) is not UnquantizedFusedMoEMethod:
        return f"it has a method of its own, {type(method).__name__}"
    is_summed_by_the_model = getattr(config, "use_deferred_moe_finalize", False)
    return (
        subclasses.unsupported_reason(type(module), RoutedExperts)
        or config_unsupported_reason(config)
        or model.first_reason(
            {
                model.WEIGHTED_INPUT: module.apply_router_weight_on_input,
                "the model sums the experts' outputs itself": is_summed_by_the_model,
            }
        )
    )


def _modules(loaded: LoadedModel) -> Iterator[tuple[str, Any]]:
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    for name, module in loaded.model.named_modules():
        if isinstance(module, RoutedExperts):
            yield name, module


def _describe(
    name: str, module: Any, kernel_unsupported_reason: Callable[..., str | None]
) -> ExpertLayer:
    config, method = module.moe_config, module.quant_method
    if reason := layer_unsupported_reason(module, method):
        return ExpertLayer(name, module, reason)
    w2, activation = module.w2_weight, activation_of(config)
    assert activation is not None
    reason = kernel_unsupported_reason(w2.device, w2.dtype, *sizes(config))
    keys = ("expert_map", *(("w13_bias", "w2_bias") if config.has_bias else ()))
    tensors = {key: key for key in keys}
    return ExpertLayer(name, module, reason, module.top_k, activation, tensors=tensors)


def _layout_reason(module: Any) -> str | None:
    backend = module.quant_method.unquantized_backend
    return (
        None if backend.name == "TRITON" else f"{backend.value} has its own layout of the weights"
    )


def find_layers(
    loaded: LoadedModel, kernel_unsupported_reason: Callable[..., str | None]
) -> Iterator[ExpertLayer]:
    """For a route that takes the backends as they are."""
    for name, module in _modules(loaded):
        layer = _describe(name, module, kernel_unsupported_reason)
        yield replace(layer, unsupported_reason=layer.unsupported_reason or _layout_reason(module))


def _layers(loaded: LoadedModel) -> Iterator[ExpertLayer]:
    """A layer that is declined keeps its backend, so that is the last reason to give."""
    # Calibration times Triton's backend, which says nothing of a gain over any other.
    may_move = session.is_chosen(model.NAME) and not session.is_candidate(model.NAME)
    for name, module in _modules(loaded):
        layer = _describe(name, module, model.kernel_unsupported_reason)
        reason = model.unsupported_reason(loaded, layer)
        if not reason and not (may_move and module.quant_method.moe_kernel is None):
            reason = _layout_reason(module)
        yield replace(layer, unsupported_reason=reason)


def benchmarks(route: str, loaded: LoadedModel) -> Iterator[Benchmark]:
    return model.benchmarks("vllm", loaded, _layers(loaded))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(loaded, _layers(loaded))


def preallocate(loaded: LoadedModel) -> None:
    with loading.building(loaded.device):  # Weights that lose their padding are made anew.
        model.preallocate(loaded, _layers(loaded), vllm_backend.use_triton)


def attach(route: str, loaded: LoadedModel) -> model.PackedExperts:
    return model.PackedExperts(loaded, _layers(loaded))


def release_unserved(loaded: LoadedModel) -> None:
    """For a layer that was declined only once it was loaded, as after a failed self-check."""
    for _, module in _modules(loaded):
        if find(module) is None and vllm_backend.was_moved(module):
            with loaded.weights_pool():
                vllm_backend.use_stock(module)
