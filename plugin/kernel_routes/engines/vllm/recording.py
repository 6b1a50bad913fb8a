"""The calls that are recorded in vLLM."""

from collections.abc import Mapping
from typing import Any

from kernel_routes.engines import recording
from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.engines.vllm import exact_topk, lifecycle, linear_layers
from kernel_routes.validate.suite.definitions import moe_routing


def _topk(call: Mapping[str, Any]) -> recording.Call:
    k = call["token_topk"] // call["compress_ratio"]
    return recording.topk_call(call["logits"], call["visible_blocks"], k)


HOOKS = (
    *(
        Hook(f"{worker}.{method}", recording.paused)
        for worker in lifecycle.WORKERS
        for method in ("determine_available_memory", "compile_or_warm_up_model")
    ),
    recording.hook(
        f"{linear_layers.LAYERS}.linear:UnquantizedLinearMethod.apply",
        ("layer", "x", "bias"),
        recording.linear_call,
    ),
    *if_present(
        *(recording.hook(h.target, h.parameters, _topk, "block_indices") for h in exact_topk.HOOKS)
    ),
    recording.native_hook("vllm", moe_routing.ROUTING, lambda c: c["scoring_func"] == "softmax"),
)
