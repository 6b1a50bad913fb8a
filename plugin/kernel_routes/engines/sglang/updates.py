"""Weight updates, sleep and export in SGLang."""

from functools import partial
from typing import Any

from torch import Tensor

from kernel_routes.engines import saving, updates
from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.engines.sglang import fused_experts
from kernel_routes.engines.updates import Original
from kernel_routes.errors import RouteError
from kernel_routes.weights import freed_tensor
from kernel_routes.weights.activity import NOW


def _update(is_whole: bool, original: Original, manager: Any, request: Any) -> Any:
    """One rank answers for all, so it must know how each one fared."""
    from sglang.srt.distributed import communication_op
    from sglang.srt.managers.io_struct import AbortReq
    from sglang.srt.runtime_context import get_parallel

    result = updates.run(partial(original, manager, request), is_whole=is_whole)
    gather = getattr(communication_op, "control_request_all_gather_object", None)
    # Pipeline stages and older releases cannot agree, and so stop the server.
    if result is None or gather is None or get_parallel().pp_size > 1:
        if failure := NOW.take_failure():
            raise RouteError(failure)
        return result
    outcome = updates.Outcome.merge(gather(updates.Outcome.take()))
    NOW.is_gated = outcome.has_lost_writes
    if failure := outcome.failure:
        result.success = False
        result.message = f"{failure} {updates.REFUSAL}"
        manager.scheduler.abort_request(AbortReq(abort_all=True, abort_message=updates.REFUSAL))
    elif outcome.rejection:
        result.success = False
        result.message = outcome.rejection
    return result


def _admit(original: Original, scheduler: Any, req: Any) -> Any:
    """Refuses requests while a failed update has left the weights incomplete."""
    if NOW.is_gated:
        scheduler._abort_unavailable(req, message=updates.REFUSAL)
        return False
    return original(scheduler, req)


def _resume(original: Original, manager: Any, request: Any) -> Any:
    from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS

    result = original(manager, request)
    if GPU_MEMORY_TYPE_WEIGHTS not in manager.offload_tags:
        updates.after_wake()
    return result


def _hash(original: Original, t: Tensor) -> Any:
    return original(t.clone() if freed_tensor.values_of(t) else t)


UPDATER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_PARTIAL_UPDATE = partial(_update, False)
_WHOLE_UPDATE = partial(_update, True)
HOOKS = (
    Hook(f"{UPDATER}.update_weights_from_distributed", _PARTIAL_UPDATE),
    Hook(f"{UPDATER}.update_weights_from_ipc", _PARTIAL_UPDATE),
    Hook(f"{UPDATER}.update_weights_from_tensor", _PARTIAL_UPDATE),
    Hook(f"{UPDATER}.update_weights_from_disk", _WHOLE_UPDATE),
    Hook("sglang.srt.managers.scheduler:Scheduler._set_or_validate_priority", _admit, ("req",)),
    Hook(f"{UPDATER}.release_memory_occupation", updates.before_sleep),
    Hook(f"{UPDATER}.resume_memory_occupation", _resume),
    Hook(
        "sglang.srt.model_loader.loader:ShardedStateLoader._filter_subtensors", saving.identifying
    ),
    *saving.HOOKS,
    fused_experts.HOOK,
    *if_present(
        Hook(f"{UPDATER}.plugin_weight_update", _PARTIAL_UPDATE),
        Hook(f"{UPDATER}.end_weight_update", _WHOLE_UPDATE),
        Hook("sglang.srt.model_executor.weight_checker:_hash_tensor", _hash, ("t",)),
    ),
)
