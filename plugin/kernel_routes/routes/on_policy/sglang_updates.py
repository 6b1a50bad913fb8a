"""Weight updates under on-policy in SGLang: no keys and values outlive the weights behind them."""

from typing import Any

import torch

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.sglang.updates import UPDATER
from kernel_routes.engines.updates import Original
from kernel_routes.routes.on_policy import model, pushed

_FLUSHED_AT = "_kernel_routes_flushed_at"  # The scheduler's count of steps.


def _update(original: Original, manager: Any, request: Any) -> Any:
    """Whatever the request's `flush_cache` says. No step runs between the flush and the update."""
    from sglang.srt.managers.io_struct import PauseGenerationReqInput

    if model.running() is None:
        return original(manager, request)
    scheduler = manager.scheduler
    was_paused = scheduler.pause_state.paused
    # This also lets go of a request that has just been answered.
    # Running requests keep their tokens, and compute their keys and values again.
    scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
    if getattr(scheduler, _FLUSHED_AT, None) != scheduler.forward_ct:
        # No request holds keys now, but SGLang would refuse while one waits, as for its grammar.
        scheduler.flush_cache(empty_cache=False, pp_all_idle=True)
        setattr(scheduler, _FLUSHED_AT, scheduler.forward_ct)
    if not was_paused:
        scheduler.pause_state.resume()
    if not getattr(request, "flush_cache", False):
        return original(manager, request)
    request.flush_cache = False
    result = original(manager, request)
    if request.torch_empty_cache:
        torch.cuda.empty_cache()
    return result


def _load_directly(original: Original, network: Any, named_tensors: pushed.Named) -> None:
    if model.running():
        # SGLang knows a tied weight by its first name only.
        named_tensors = list(pushed.filter_parameters(network, named_tensors, aliases=False))
    original(network, named_tensors)


_UPDATES = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "ipc", "tensor")),
    "plugin_weight_update",
    "end_weight_update",  # RDMA writes come with no other call.
)
HOOKS = (
    *(Hook(f"{UPDATER}.{method}", _update) for method in _UPDATES),
    Hook(
        "sglang.srt.model_executor.model_runner_components.weight_updater"
        ":_model_load_weights_direct",
        _load_directly,
        ("model", "named_tensors"),
    ),
)
