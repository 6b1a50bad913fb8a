"""The calls that are recorded in SGLang."""

from collections.abc import Mapping
from typing import Any

from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.engines.sglang import lifecycle
from kernel_routes.layers.linear import sglang as linear
from kernel_routes.routes.exact_topk import sglang as exact_topk
from kernel_routes.tools.recording import recorder
from kernel_routes.validate.suite.definitions import moe_routing, sparse_attention


def _ranged_topk(call: Mapping[str, Any]) -> recorder.Call:
    starts = call["row_starts"]
    return recorder.topk_call(
        call["logits"], (call["row_ends"] - starts).int(), call["topk"], starts.int()
    )


def _is_plain_softmax(call: Mapping[str, Any]) -> bool:
    return call["scoring_func"] == "softmax" and call["packed_out"] is None


_FAST_TOPK, *_RANGED_TOPKS = exact_topk.HOOKS
_QSA_HOOKS = (
    recorder.hook(
        _FAST_TOPK.target,
        _FAST_TOPK.parameters,
        lambda c: recorder.topk_call(c["score"], c["lengths"], c["topk"], c["row_starts"]),
    ),
    *(recorder.hook(hook.target, hook.parameters, _ranged_topk) for hook in _RANGED_TOPKS),
    recorder.native_hook("sglang", sparse_attention.FRESH),
    recorder.native_hook("sglang", sparse_attention.CACHED),
)
HOOKS = (
    Hook(lifecycle.START_UP, recorder.paused),
    recorder.hook(f"{linear.LINEAR_METHOD}.apply", ("layer", "x", "bias"), recorder.linear_call),
    *if_present(*_QSA_HOOKS),
    recorder.native_hook("sglang", moe_routing.ROUTING, _is_plain_softmax),
)
