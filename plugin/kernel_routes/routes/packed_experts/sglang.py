"""packed-experts in SGLang. It stands in for the Triton runner, which keeps weights as loaded."""

from collections.abc import Callable, Iterator
from typing import Any

from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines import subclasses
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.kernels.moe.expert_operands import Activation
from kernel_routes.layers.moe.layer import ExpertLayer, find
from kernel_routes.routes.packed_experts import model

_METHOD = "sglang.srt.layers.quantization.unquant:UnquantizedFusedMoEMethod"
_BIASES = {"w13_bias": "w13_weight_bias", "w2_bias": "w2_weight_bias"}


def activation_of(config: Any) -> Activation | None:
    """As the Triton runner reads these settings."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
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

    if (served := find(layer)) is None:
        return original(method, layer, dispatch_output)
    chosen = dispatch_output.topk_output
    out = served(dispatch_output.hidden_states, chosen.topk_weights, chosen.topk_ids)
    return StandardCombineInput(hidden_states=out)


APPLY = Hook(f"{_METHOD}.apply", _apply, ("layer", "dispatch_output"))
HOOKS = (Hook(f"{_METHOD}.create_weights", model.create_weights, ("layer",)), APPLY)


def _server_unsupported_reason() -> str | None:
    from sglang.srt.environ import envs
    from sglang.srt.layers.moe import get_moe_a2a_backend
    from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

    all_to_all, interleave = get_moe_a2a_backend(), "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"
    return model.first_reason(
        {
            model.LORA: get_lora().enable_lora or get_lora().lora_paths,
            model.EPLB: get_exec().moe.enable_eplb,
            f"--moe-a2a-backend is {all_to_all.value}": not all_to_all.is_none(),
            "elastic expert parallelism moves experts": get_exec().moe.elastic_ep_backend,
            "DWDP fetches other ranks' experts": getattr(get_parallel(), "dwdp_size", 1) > 1,
            f"{interleave} reorders the weights": (
                hasattr(envs, interleave) and getattr(envs, interleave).get()
            ),
        }
    )


def _unsupported_reason(module: Any, plain_layer: Any, plain_method: Any) -> str | None:
    method, config = module.quant_method, module.moe_runner_config
    if type(method) is not plain_method:
        return f"it has a method of its own, {type(method).__name__}"
    if reason := subclasses.unsupported_reason(type(module), plain_layer):
        return reason
    runner = method.runner.runner_backend
    return _server_unsupported_reason() or model.first_reason(
        {
            f"its runner is {runner.value}, not triton": not runner.is_triton(),
            "AMX has its own layout of the weights": getattr(module, "use_intel_amx_backend", None),
            model.UNGATED: not config.is_gated,
            f"the op lacks this form of {config.activation}": activation_of(config) is None,
            model.WEIGHTED_INPUT: config.apply_router_weight_on_input,
            "the model sums the experts' outputs itself": config.no_combine,
        }
    )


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
            # On the CPU the models apply this factor themselves.
            scale = config.routed_scaling_factor if module.w2_weight.device.type == "cuda" else None
            biases = {key: bias for key, bias in _BIASES.items() if hasattr(module, bias)}
            scale = 1.0 if scale is None else scale
            yield ExpertLayer(name, module, None, config.top_k, activation, scale, biases)


def benchmarks(route: str, loaded: LoadedModel) -> Iterator[Benchmark]:
    return model.benchmarks("sglang", loaded, find_layers(loaded))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(loaded, find_layers(loaded))


def preallocate(loaded: LoadedModel) -> None:
    model.preallocate(loaded, find_layers(loaded))


def attach(route: str, loaded: LoadedModel) -> model.PackedExperts:
    return model.PackedExperts(loaded, find_layers(loaded))
