"""packed-experts in vLLM.

Most of its backends pad the weights, and reorder them after each load. A layer that the route will
take is therefore built for Triton's, which does neither. Not so if calibration may yet drop the
route: it times Triton's, and a layer that it drops must have the backend that vLLM wanted.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from kernel_routes.calibration.contests import Contest
from kernel_routes.calibration.self_check import Trial
from kernel_routes.engines import hooks, session
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.errors import RouteError
from kernel_routes.kernels.expert_operands import Activation
from kernel_routes.routes.packed_experts import model
from kernel_routes.routes.packed_experts.layer import ExpertLayer, find
from kernel_routes.weights import loading, released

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


def config_obstacle(config: Any) -> str | None:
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
    inner = config.intermediate_size_per_partition_unpadded
    return config.num_local_experts, config.hidden_dim, inner


def _hooks_fit() -> bool:
    """If not, `auto` drops the route once the model is built, too late for this choice."""
    try:
        for hook in HOOKS:
            hooks.resolve(hook)
    except RouteError:
        return False
    return True


def triton_backend() -> tuple[Any, type]:
    from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle

    triton = oracle.UnquantizedMoeBackend.TRITON
    (experts,) = oracle.backend_to_kernel_cls(triton)
    return triton, experts


def _select_backend(original: Callable[..., Any], moe_config: Any) -> Any:
    config = moe_config
    device = loading.building_on()
    if device is None or not session.is_chosen(model.NAME) or not _hooks_fit():
        return original(config)
    if session.is_candidate(model.NAME):
        return original(config)
    if config_obstacle(config) or model.kernel_obstacle(device, config.in_dtype, *sizes(config)):
        return original(config)
    return triton_backend()


def _replace_parameter(
    original: Callable[..., None], layer: Any, param_name: str, new_tensor: Any, **kwargs: Any
) -> None:
    """Triton's backend hands back the weight that it got. A new parameter would be an alias."""
    if new_tensor is not getattr(layer, param_name, None) or not released.values_of(new_tensor):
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


SELECT_BACKEND = f"{_MODULE}:select_unquantized_moe_backend"
APPLY = Hook(f"{_METHOD}.apply", _apply, ("layer", "x", "topk_weights", "topk_ids"))
HOOKS = (
    Hook(SELECT_BACKEND, _select_backend, ("moe_config",)),
    Hook(f"{_MODULE}:replace_parameter", _replace_parameter, ("layer", "param_name", "new_tensor")),
    Hook(f"{_METHOD}.create_weights", model.create_weights, ("layer",)),
    APPLY,
)


def _obstacle(
    module: Any, plain_layer: Any, plain_method: Any, kernel_obstacle: Callable[..., str | None]
) -> str | None:
    method = module.quant_method
    if module.moe_config.is_lora_enabled:  # It replaces the method.
        return model.LORA
    if type(method) is not plain_method:
        return f"it has a method of its own, {type(method).__name__}"
    if type(module) is not plain_layer:
        return f"it is a {type(module).__name__}"
    w2, backend = module.w2_weight, method.unquantized_backend
    return (
        config_obstacle(module.moe_config)
        or kernel_obstacle(w2.device, w2.dtype, *sizes(module.moe_config))
        or model.first_reason(
            {
                model.WEIGHTED_INPUT: module.apply_router_weight_on_input,
                f"{backend.value} has its own layout of the weights": backend.name != "TRITON",
            }
        )
    )


def find_layers(
    loaded: LoadedModel, kernel_obstacle: Callable[..., str | None] = model.kernel_obstacle
) -> Iterator[ExpertLayer]:
    from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod

    for name, module in loaded.model.named_modules():
        if not isinstance(module, RoutedExperts):
            continue
        config = module.moe_config
        if reason := _obstacle(module, RoutedExperts, UnquantizedFusedMoEMethod, kernel_obstacle):
            yield ExpertLayer(name, module, reason)
        elif activation := activation_of(config):
            keys = ("expert_map", *(("w13_bias", "w2_bias") if config.has_bias else ()))
            tensors = {key: key for key in keys}
            yield ExpertLayer(name, module, None, module.top_k, activation, tensors=tensors)


def contests(route: str, loaded: LoadedModel) -> Iterator[Contest]:
    return model.contests("vllm", loaded, find_layers(loaded))


def trials(route: str, loaded: LoadedModel) -> Iterator[Trial]:
    return model.trials(loaded, find_layers(loaded))


def claim(loaded: LoadedModel) -> None:
    model.claim(loaded, find_layers(loaded))


def adopt(route: str, loaded: LoadedModel) -> model.PackedExperts:
    return model.PackedExperts(loaded, find_layers(loaded))
