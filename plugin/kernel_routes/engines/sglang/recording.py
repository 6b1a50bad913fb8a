"""The calls that are recorded in SGLang."""

from collections.abc import Mapping
from typing import Any

from kernel_routes.engines import recording
from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.validate.suite.definitions import moe_routing, sparse_attention

_QSA = "sglang.srt.layers.attention.qsa"


def _ranged_topk(call: Mapping[str, Any]) -> recording.Call:
    starts = call["row_starts"]
    return recording.topk_call(
        call["logits"], (call["row_ends"] - starts).int(), call["topk"], starts.int()
    )


def _is_plain_softmax(call: Mapping[str, Any]) -> bool:
    return call["scoring_func"] == "softmax" and call["packed_out"] is None


_QSA_HOOKS = (
    recording.hook(
        "sglang.kernels.ops.attention.fast_topk:fast_topk",
        ("score", "lengths", "topk", "row_starts"),
        lambda c: recording.topk_call(c["score"], c["lengths"], c["topk"], c["row_starts"]),
    ),
    *(
        recording.hook(
            f"{_QSA}.{module}:qsa_fast_topk",
            ("logits", "row_starts", "row_ends", "topk"),
            _ranged_topk,
        )
        for module in ("qsa_indexer", "metadata")
    ),
    recording.native_hook("sglang", sparse_attention.FRESH),
    recording.native_hook("sglang", sparse_attention.CACHED),
)
HOOKS = (
    Hook("sglang.srt.managers.scheduler:Scheduler.init_model_worker", recording.paused),
    recording.hook(
        "sglang.srt.layers.quantization.unquant:UnquantizedLinearMethod.apply",
        ("layer", "x", "bias"),
        recording.linear_call,
    ),
    *if_present(*_QSA_HOOKS),
    recording.native_hook("sglang", moe_routing.ROUTING, _is_plain_softmax),
)
