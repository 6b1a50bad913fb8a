"""Finds SGLang's layers of experts, and hooks the method that runs them.

The hook replaces the Triton runner, which keeps weights in the layout in which they were loaded.
"""

from collections.abc import Callable, Iterator
from typing import Any

from kernel_routes.engines import subclasses
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.kernels.moe.expert_operands import Activation
from kernel_routes.layers.moe import reasons
from kernel_routes.layers.moe.layer import ExpertLayer, find

METHOD = "sglang.srt.layers.quantization.unquant:UnquantizedFusedMoEMethod"
_BIASES = {"w13_bias": "w13_weight_bias", "w2_bias": "w2_weight_bias"}


def activation_of(config: Any) -> Activation | None:
    """As the Triton runner reads these settings."""
    name = config.activation
    alpha = config.gemm1_alpha
    limit = config.gemm1_clamp_limit
    if name != "silu":
        is_served = name in ("gelu", "gelu_tanh") and alpha is None and limit is None
        return Activation(name) if is_served else None
    if alpha is not None:
        is_served = limit is not None and not getattr(config, "gate_up_interleaved", True)
        return Activation(name, alpha, 1.0, limit) if is_served else None
    if limit is not None:
        return Activation("silu_then_clamp", limit=limit)
    return Activation() if config.swiglu_limit is None else Activation(limit=config.swiglu_limit)


def _apply(original: Callable[..., Any], method: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    served = find(layer)
    if served is None:
        return original(method, layer, dispatch_output)
    chosen = dispatch_output.topk_output
    out = served(dispatch_output.hidden_states, chosen.topk_weights, chosen.topk_ids)
    return StandardCombineInput(hidden_states=out)


APPLY = Hook(f"{METHOD}.apply", _apply, ("layer", "dispatch_output"))


def _server_unsupported_reason() -> str | None:
    from sglang.srt.environ import envs
    from sglang.srt.layers.moe import get_moe_a2a_backend
    from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

    all_to_all = get_moe_a2a_backend()
    interleave = "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"
    return reasons.first(
        {
            reasons.LORA: get_lora().enable_lora or get_lora().lora_paths,
            reasons.EPLB: get_exec().moe.enable_eplb,
            f"--moe-a2a-backend is {all_to_all.value}": not all_to_all.is_none(),
            "elastic expert parallelism moves experts": get_exec().moe.elastic_ep_backend,
            "DWDP fetches other ranks' experts": getattr(get_parallel(), "dwdp_size", 1) > 1,
            f"{interleave} reorders the weights": (
                hasattr(envs, interleave) and getattr(envs, interleave).get()
            ),
        }
    )


def _unsupported_reason(module: Any, plain_layer: Any, plain_method: Any) -> str | None:
    method = module.quant_method
    config = module.moe_runner_config
    if type(method) is not plain_method:
        return f"it has a method of its own, {type(method).__name__}"
    if reason := subclasses.unsupported_reason(type(module), plain_layer):
        return reason
    if reason := _server_unsupported_reason():
        return reason
    runner = method.runner.runner_backend
    return reasons.first(
        {
            f"its runner is {runner.value}, not triton": not runner.is_triton(),
            "AMX has its own layout of the weights": getattr(module, "use_intel_amx_backend", None),
            reasons.UNGATED: not config.is_gated,
            f"the op lacks this variant of {config.activation}": activation_of(config) is None,
            reasons.WEIGHTED_INPUT: config.apply_router_weight_on_input,
            reasons.SUMMED_BY_THE_MODEL: config.no_combine,
        }
    )


def _scale(module: Any) -> float:
    scale: float | None = module.moe_runner_config.routed_scaling_factor
    # On the CPU, the models apply this factor themselves.
    if scale is None or module.w2_weight.device.type != "cuda":
        return 1.0
    return scale


def find_layers(loaded: LoadedModel) -> Iterator[ExpertLayer]:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    for name, module in loaded.model.named_modules():
        if not isinstance(module, FusedMoE):
            continue
        config = module.moe_runner_config
        if reason := _unsupported_reason(module, FusedMoE, UnquantizedFusedMoEMethod):
            yield ExpertLayer(name, module, reason)
        elif activation := activation_of(config):
            biases = {key: bias for key, bias in _BIASES.items() if hasattr(module, bias)}
            yield ExpertLayer(name, module, None, config.top_k, activation, _scale(module), biases)
