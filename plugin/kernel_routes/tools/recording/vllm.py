"""The calls that are recorded in vLLM."""

from collections.abc import Mapping
from typing import Any

from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.engines.vllm import lifecycle
from kernel_routes.layers.linear import vllm as linear
from kernel_routes.routes.exact_topk import vllm as exact_topk
from kernel_routes.tools.recording import recorder
from kernel_routes.validate.suite.definitions import moe_routing


def _topk(call: Mapping[str, Any]) -> recorder.Call:
    k = call["token_topk"] // call["compress_ratio"]
    return recorder.topk_call(call["logits"], call["visible_blocks"], k)


HOOKS = (
    *(
        Hook(f"{worker}.{method}", recorder.paused)
        for worker in lifecycle.WORKERS
        for method in ("determine_available_memory", "compile_or_warm_up_model")
    ),
    recorder.hook(
        f"{linear.LAYERS}.linear:UnquantizedLinearMethod.apply",
        ("layer", "x", "bias"),
        recorder.linear_call,
    ),
    *if_present(
        *(recorder.hook(h.target, h.parameters, _topk, "block_indices") for h in exact_topk.HOOKS)
    ),
    recorder.native_hook("vllm", moe_routing.ROUTING, lambda c: c["scoring_func"] == "softmax"),
)
