"""The calls that are recorded in vLLM."""

from collections.abc import Mapping
from typing import Any

from kernel_routes.engines import recording
from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.validate.suite.definitions import moe_routing

_WORKERS = ("vllm.v1.worker.gpu_worker:Worker", "vllm.v1.worker.cpu_worker:CPUWorker")


def _topk(call: Mapping[str, Any]) -> recording.Call:
    k = call["token_topk"] // call["compress_ratio"]
    return recording.topk_call(call["logits"], call["visible_blocks"], k)


HOOKS = (
    *(
        Hook(f"{worker}.{method}", recording.paused)
        for worker in _WORKERS
        for method in ("determine_available_memory", "compile_or_warm_up_model")
    ),
    recording.hook(
        "vllm.model_executor.layers.linear:UnquantizedLinearMethod.apply",
        ("layer", "x", "bias"),
        recording.linear_call,
    ),
    *if_present(
        recording.hook(
            "vllm.models.qwen4_exp.nvidia.ops.qsa_indexer:_topk",
            ("logits", "visible_blocks", "token_topk", "compress_ratio", "block_indices"),
            _topk,
            fills="block_indices",
        )
    ),
    recording.native_hook("vllm", moe_routing.ROUTING, lambda c: c["scoring_func"] == "softmax"),
)
