"""The calls that are recorded in SGLang."""

from collections.abc import Mapping
from typing import Any

from kernel_routes.engines import recording
from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.engines.sglang import exact_topk, lifecycle, linear_layers
from kernel_routes.validate.suite.definitions import moe_routing, sparse_attention


def _ranged_topk(call: Mapping[str, Any]) -> recording.Call:
    starts = call["row_starts"]
    return recording.topk_call(
        call["logits"], (call["row_ends"] - starts).int(), call["topk"], starts.int()
    )


def _is_plain_softmax(call: Mapping[str, Any]) -> bool:
    return call["scoring_func"] == "softmax" and call["packed_out"] is None


_FAST_TOPK, *_RANGED_TOPKS = exact_topk.HOOKS
_QSA_HOOKS = (
    recording.hook(
        _FAST_TOPK.target,
        _FAST_TOPK.parameters,
        lambda c: recording.topk_call(c["score"], c["lengths"], c["topk"], c["row_starts"]),
    ),
    *(recording.hook(hook.target, hook.parameters, _ranged_topk) for hook in _RANGED_TOPKS),
    recording.native_hook("sglang", sparse_attention.FRESH),
    recording.native_hook("sglang", sparse_attention.CACHED),
)
HOOKS = (
    Hook(lifecycle.START_UP, recording.paused),
    recording.hook(
        f"{linear_layers.LINEAR_METHOD}.apply", ("layer", "x", "bias"), recording.linear_call
    ),
    *if_present(*_QSA_HOOKS),
    recording.native_hook("sglang", moe_routing.ROUTING, _is_plain_softmax),
)
