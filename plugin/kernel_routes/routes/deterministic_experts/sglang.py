"""deterministic-experts in SGLang."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor

from kernel_routes import models
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.linear.sglang import tp_transport
from kernel_routes.layers.moe import sglang as experts
from kernel_routes.layers.moe.layer import ExpertLayer
from kernel_routes.ops import sigmoid_routing
from kernel_routes.ops.sigmoid_gate import sigmoid_gate
from kernel_routes.routes.deterministic_experts import model
from kernel_routes.routes.deterministic_experts.router import Router, ServedRouter, Sigmoid, Softmax

KEPT_APART = f"{model.NAME} sums the shared expert in the same way on any number of ranks."


def _lay_out_shared_experts(
    original: Callable[..., Any], model_class: type, hf_config: Any, quant_config: Any
) -> Any:
    """On one GPU, SGLang would make the shared expert one more of the routed ones."""
    family = models.find(hf_config.model_type)
    if quant_config is None and family.shared_expert_blocks:
        members = {"shared_experts_fusion_disable_reason": staticmethod(lambda *_: KEPT_APART)}
        model_class = type(model_class.__name__, (model_class,), members)
    return original(model_class, hf_config, quant_config)


HOOKS = (
    experts.APPLY,
    # The loader has imported this by name before SGLang loads its plugins.
    Hook(
        "sglang.srt.model_loader.loader:resolve_shared_experts_config",
        _lay_out_shared_experts,
        ("model_class", "hf_config", "quant_config"),
        optional=True,
    ),
)


def _softmax_router(block: Any, module: Any) -> Router | None:
    """SGLang lets a model bring its own routing function, so this takes no hook."""
    from sglang.srt.layers.moe.topk import TopK

    found = [child.topk_config for child in block.children() if type(child) is TopK]
    if len(found) != 1:
        return None
    (config,) = found
    is_plain = config.scoring_func == "softmax" and not (
        config.use_grouped_topk
        or config.custom_routing_function
        or config.correction_bias is not None
        or config.num_shared_topk_slots
        or config.apply_routed_scaling_factor_on_output
    )
    if not is_plain:
        return None
    rule = Softmax(module.num_experts, config.top_k, config.renormalize)
    return Router(rule, partial(setattr, config, "custom_routing_function"))


def _sigmoid_router(block: Any, module: Any) -> Router | None:
    config = block.topk.topk_config
    if not config.use_grouped_topk or config.correction_bias is None:
        return None
    settings = sigmoid_routing.Settings(
        config.top_k,
        config.num_expert_group,
        config.topk_group,
        config.renormalize,
        float(block.routed_scaling_factor),
    )

    def replace_by(served: ServedRouter) -> None:
        config.custom_routing_function = served
        config.use_grouped_topk = False
        config.apply_routed_scaling_factor_on_output = False
        block.routed_scaling_factor = 1.0

    return Router(Sigmoid(module.num_experts, settings, block.gate), replace_by)


def _with_gated_shared_expert(block: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    """SGLang's own forward multiplies the gate's weight inside a fused kernel."""
    from sglang.srt.models.qwen2_moe import reduce_moe_output

    shared = block.shared_expert(hidden_states)
    gate = block.shared_expert_gate(hidden_states)
    gated = sigmoid_gate(shared, gate[0] if isinstance(gate, tuple) else gate)
    out: Tensor = block._forward_router_experts(hidden_states) + gated
    if block.reduce_results:
        out = reduce_moe_output(out)
    return out


def _take_shared_expert(block: Any, runner: Any) -> bool:
    """Moves it to the main stream, if the block is of a known kind."""
    family = models.find(runner.model_config.hf_text_config.model_type)
    if type(block).__name__ not in family.shared_expert_blocks:
        return False
    if getattr(block, "shared_expert", None) is not None and hasattr(block, "reduce_results"):
        block.forward = MethodType(_with_gated_shared_expert, block)
    elif not hasattr(block, "shared_experts"):
        return False
    block.alt_stream = None
    return True


def _place(loaded: LoadedModel, layer: ExpertLayer) -> model.Placement:
    module = layer.module
    why_uneven = None
    if module.moe_tp_size > 1:
        why_uneven = model.tp_caveat(f"--ep-size {module.moe_tp_size * module.moe_ep_size}")
    elif module.num_experts != module.w2_weight.shape[0] * module.moe_ep_size:
        why_uneven = model.UNEVEN  # Each rank also holds the fused shared experts.
    block_name = layer.name.rpartition(".")[0]
    block = loaded.model.get_submodule(block_name)
    router = _softmax_router(block, module)
    shared_block = block_name if _take_shared_expert(block, loaded.runner) else None
    if shared_block and router is None:
        router = _sigmoid_router(block, module)
    return model.Placement(router, why_uneven, shared_block=shared_block)


def attach(route: str, loaded: LoadedModel) -> model.DeterministicExperts:
    layers = experts.find_layers(loaded)
    return model.DeterministicExperts(loaded, layers, partial(_place, loaded), tp_transport(loaded))
