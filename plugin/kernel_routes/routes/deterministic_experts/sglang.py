"""deterministic-experts in SGLang."""

from functools import partial
from typing import Any

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.linear.sglang import tp_transport
from kernel_routes.layers.moe import sglang as experts
from kernel_routes.layers.moe.layer import ExpertLayer
from kernel_routes.routes.deterministic_experts import model

HOOKS = (experts.APPLY,)


def _router(block: Any, module: Any) -> model.Router | None:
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
    replace_by = partial(setattr, config, "custom_routing_function")
    return model.Router(module.num_experts, config.renormalize, replace_by) if is_plain else None


def _place(loaded: LoadedModel, layer: ExpertLayer) -> model.Placement:
    module = layer.module
    why_uneven = None
    if module.moe_tp_size > 1:
        why_uneven = model.tp_caveat(f"--ep-size {module.moe_tp_size * module.moe_ep_size}")
    elif module.num_experts != module.w2_weight.shape[0] * module.moe_ep_size:
        why_uneven = model.UNEVEN  # Each rank also holds the fused shared experts.
    block = loaded.model.get_submodule(layer.name.rpartition(".")[0])
    return model.Placement(_router(block, module), why_uneven)


def attach(route: str, loaded: LoadedModel) -> model.DeterministicExperts:
    layers = experts.find_layers(loaded)
    return model.DeterministicExperts(loaded, layers, partial(_place, loaded), tp_transport(loaded))
