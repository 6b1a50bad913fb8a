"""deterministic-experts in vLLM."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor

from kernel_routes import models
from kernel_routes.engines import session
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.linear.vllm import tp_transport
from kernel_routes.layers.moe import vllm as experts
from kernel_routes.layers.moe import vllm_backend
from kernel_routes.layers.moe.layer import ExpertLayer, find
from kernel_routes.ops import routing, sigmoid_routing
from kernel_routes.ops.sigmoid_gate import sigmoid_gate
from kernel_routes.routes.deterministic_experts import model
from kernel_routes.routes.deterministic_experts.router import Router, ServedRouter, Sigmoid, Softmax

_PACKAGE = "vllm.model_executor.layers.fused_moe"
_ATTRIBUTE = "_kernel_routes_router"
_OTHER_ROUTING = ("use_grouped_topk", "custom_routing_function", "e_score_correction_bias")


def _get_quant_method(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Only a layer that the route will serve is built for Triton, which keeps weights as loaded."""
    method = original(module, *args, **kwargs)
    if not session.is_chosen(model.NAME):
        return method
    config = module.moe_config
    is_declined = (
        experts.layer_unsupported_reason(module, method)
        or model.kernel_unsupported_reason(None, config.in_dtype, *experts.sizes(config))
        or routing.unsupported_reason(max(config.num_local_experts, module.top_k), module.top_k)
    )
    if not is_declined:
        method.unquantized_backend, method.experts_cls = vllm_backend.triton()
    return method


def _compute_routing(
    original: Callable[..., Any],
    router: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    served = getattr(router, _ATTRIBUTE, None)
    if served is None:
        return original(router, hidden_states, router_logits, *args, **kwargs)
    return served(router_logits)


def _reduce(
    original: Callable[..., Tensor],
    runner: Any,
    states: Tensor,
    trunc_size: int | None,
    output_is_reduced: bool | None = None,
) -> Tensor:
    served = find(runner.routed_experts)
    has_total = served is not None and served.gives_total
    return original(runner, states, trunc_size, has_total or output_is_reduced)


_SOFTMAX_ROUTERS = {"FusedTopKRouter": "fused_topk_router", "CPURouter": "cpu_router"}
_SIGMOID_ROUTERS = ("GroupedTopKRouter", "FusedTopKBiasRouter", "CPURouter")
HOOKS = (
    Hook(f"{_PACKAGE}.routed_experts:RoutedExperts._get_quant_method", _get_quant_method),
    experts.APPLY,
    Hook(
        f"{_PACKAGE}.runner.moe_runner:MoERunner._maybe_reduce_final_output",
        _reduce,
        ("states", "trunc_size", "output_is_reduced"),
    ),
    *(
        Hook(
            f"{_PACKAGE}.router.{module}:{kind}._compute_routing",
            _compute_routing,
            ("hidden_states", "router_logits"),
        )
        for kind, module in _SOFTMAX_ROUTERS.items()
    ),
)


def _softmax_router(router: Any) -> Router | None:
    if type(router).__name__ not in _SOFTMAX_ROUTERS or router.scoring_func != "softmax":
        return None
    settings = (getattr(router, name, None) for name in _OTHER_ROUTING)
    if any(value is not None and value is not False for value in settings):
        return None
    rule = Softmax(router.global_num_experts, router.top_k, router.renormalize)
    return Router(rule, partial(setattr, router, _ATTRIBUTE))


def _sigmoid_router(block: Any) -> Router | None:
    runner = block.experts
    router = runner.router
    if type(router).__name__ not in _SIGMOID_ROUTERS or router.scoring_func != "sigmoid":
        return None
    settings = sigmoid_routing.Settings(
        router.top_k,
        getattr(router, "num_expert_group", 1),
        getattr(router, "topk_group", 1),
        router.renormalize,
        float(block.routed_scaling_factor),
    )

    def replace_by(served: ServedRouter) -> None:
        def compute_routing(
            hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any
        ) -> Any:
            return served(router_logits)

        router._compute_routing = compute_routing
        runner.routed_scaling_factor = 1.0

    return Router(Sigmoid(router.global_num_experts, settings, block.gate), replace_by)


def _gated_shared_expert(mlp: Any, x: Tensor) -> Tensor:
    gate_up, _ = mlp.gate_up_proj(x)
    out, _ = mlp.down_proj(mlp.act_fn(gate_up))
    gate, _ = mlp.expert_gate(x)
    return sigmoid_gate(out, gate)


def _take_shared_expert(block: Any) -> bool:
    """Moves it to the main stream, if the block is of a known kind."""
    from vllm.config import get_current_vllm_config

    family = models.find(get_current_vllm_config().model_config.hf_text_config.model_type)
    if type(block).__name__ not in family.shared_expert_blocks:
        return False
    shared = block.experts.shared_experts
    if not hasattr(shared, "_stream"):
        return False
    shared._stream = None
    if (gated := getattr(block, "shared_expert", None)) is not None:
        gated.forward = MethodType(_gated_shared_expert, gated)
    return True


def _why_uneven(module: Any) -> str | None:
    parallel = module.moe_config.moe_parallel_config
    if parallel.tp_size > 1:
        return model.tp_caveat("--enable-expert-parallel")
    if module.expert_map is None:
        return None
    local_ids = module.expert_map.tolist()
    held = module.w2_weight.shape[0]
    first = parallel.ep_rank * held
    is_equal_share = len(local_ids) == held * parallel.ep_size
    is_consecutive = local_ids[first : first + held] == list(range(held))
    return None if is_equal_share and is_consecutive else model.UNEVEN


def _place(loaded: LoadedModel, layer: ExpertLayer) -> model.Placement:
    runner_name = layer.name.rpartition(".")[0]
    block_name = runner_name.rpartition(".")[0]
    runner: Any = loaded.model.get_submodule(runner_name)
    block = loaded.model.get_submodule(block_name)
    # Otherwise the all-reduce also sums another part, or is the model's own.
    is_alone = runner.shared_experts is None and runner.routed_output_transform is None
    skips_all_reduce = is_alone and not runner.moe_config.skip_final_all_reduce
    router = _softmax_router(runner.router)
    shared_block = block_name if _take_shared_expert(block) else None
    if shared_block and router is None:
        router = _sigmoid_router(block)
    return model.Placement(router, _why_uneven(layer.module), skips_all_reduce, shared_block)


def attach(route: str, loaded: LoadedModel) -> model.DeterministicExperts:
    layers = experts.find_layers(loaded, model.kernel_unsupported_reason)
    return model.DeterministicExperts(loaded, layers, partial(_place, loaded), tp_transport(loaded))
