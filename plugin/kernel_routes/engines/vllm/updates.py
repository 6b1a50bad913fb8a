"""Weight updates, sleep and export in vLLM.

A worker in a process of its own must not raise: the executor then leaves the other ranks' answers
unread, and hangs. So the engine's core asks them all after each call, and raises for them.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from kernel_routes.engines import saving, updates
from kernel_routes.engines.hooks import Hook, if_present
from kernel_routes.engines.session import session_of
from kernel_routes.engines.updates import Original, Outcome
from kernel_routes.errors import RouteError
from kernel_routes.weights import freed_tensor, store, values
from kernel_routes.weights.activity import NOW, updating

# Their writes go through the model's loaders. Any other may need the weights' storage.
LOADING_TRANSFERS = ("nccl", "ipc")


def conclude(worker: Any) -> None:
    """Ends an update call, where the worker shares a process with its caller."""
    from vllm.distributed import get_tp_group

    if NOW.updates or worker.parallel_config.distributed_executor_backend not in (
        None,
        "uni",
        "external_launcher",
    ):
        return
    group, outcomes = get_tp_group(), [_take_outcome(worker)]
    if group.world_size > 1:
        mine, outcomes = outcomes[0], outcomes * group.world_size
        torch.distributed.all_gather_object(outcomes, mine, group.cpu_group)
    _follow(outcomes, lambda call: call(worker))


def _is_in_transfer(worker: Any) -> bool:
    return getattr(worker, "_weight_update_active", False)


def _take_outcome(worker: Any) -> Outcome:
    """A rejection waits for the end of a transfer: until then the model's layers cannot run."""
    return Outcome.take(has_ended=not _is_in_transfer(worker))


def _end_transfer(worker: Any) -> None:
    """As the engine does when an update fails, so that the next one can start."""
    updates.LOG.rejected.clear()
    if _is_in_transfer(worker):
        worker._end_weight_update(refresh=False)


def _follow(outcomes: list[Outcome], on_workers: Original) -> None:
    outcome = Outcome.merge(outcomes)
    NOW.is_gated = outcome.has_lost_writes
    if outcome.failure:
        on_workers(_end_transfer)
        raise RouteError(f"{outcome.failure} {updates.REFUSAL}")
    if outcome.rejection:
        raise RouteError(outcome.rejection)


def _outcome(worker: Any) -> Outcome:
    with updating():
        values.flush_all()
    outcome = _take_outcome(worker)
    NOW.is_gated = outcome.has_lost_writes
    return outcome


def _supervised(method: Any, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any call may write weights: RL frameworks add methods of their own to the worker."""
    from vllm.v1.serial_utils import run_method

    NOW.is_supervised = True
    try:
        return run_method(worker, method, args, kwargs)
    finally:
        NOW.is_supervised = False


def _call_workers(original: Original, core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    if core.vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
        return original(core, method, *args, **kwargs)
    result = original(core, partial(_supervised, method), *args, **kwargs)
    _follow(original(core, _outcome), partial(original, core))
    return result


def _step(original: Original, core: Any) -> Any:
    if not (NOW.is_gated and core.scheduler.has_unfinished_requests()):
        return original(core)
    from vllm.outputs import RequestError
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
    from vllm.v1.request import RequestStatus

    error, by_client = RequestError("weights_incomplete", updates.REFUSAL, True), defaultdict(list)
    for request in core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR):
        output = EngineCoreOutput(request.request_id, [], error=error)
        # `LLM.generate` passes on only these two.
        output.finish_reason, output.stop_reason = FinishReason.ERROR, updates.REFUSAL
        by_client[request.client_index].append(output)
    return {client: EngineCoreOutputs(outputs=found) for client, found in by_client.items()}, False


def _update(is_whole: bool, original: Original, worker: Any, *args: Any, **kwargs: Any) -> Any:
    result = updates.run(partial(original, worker, *args, **kwargs), is_whole=is_whole)
    if session_of(worker):
        conclude(worker)
    return result


def _wake_up(original: Original, worker: Any, tags: list[str] | None = None) -> None:
    original(worker, tags)
    if tags is None or "weights" in tags:
        updates.after_wake()


def _suspend(original: Original, backend: Any, discardable: Iterable[int] = ()) -> None:
    """Waking repacks the copies beside originals, so they need no backup in host memory."""
    ours = {copy.data_ptr() for each in store.all_stores() for copy in each.copies()}
    original(backend, ours.union(discardable))


def _record_metadata(original: Original, model: torch.nn.Module) -> None:
    """A layerwise reload builds its temporary weights from these."""
    tables = [module._parameters for module in model.modules()]
    freed = [
        (t, name, p)
        for t in tables
        for name, p in t.items()
        if p is not None and freed_tensor.values_of(p)
    ]
    for table, name, parameter in freed:
        whole = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        table[name] = freed_tensor.ordinary(parameter, whole)  # type: ignore[assignment]
    original(model)
    for table, name, parameter in freed:
        table[name] = parameter


def _init_nccl(original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
    """A load plan writes into the weights' storage. Without one, the same updates still arrive."""
    original(engine, *args, **kwargs)
    if any(map(freed_tensor.values_of, engine.model.parameters())):
        engine._plan_metadata = engine._plan_manifest = None


_WORKER, _CORE = "vllm.v1.worker.gpu_worker:Worker", "vllm.v1.engine.core:EngineCore"
_LOADER = "vllm.model_executor.model_loader"
_PART, _WHOLE = partial(_update, False), partial(_update, True)
HOOKS = (
    Hook(f"{_WORKER}.update_weights", _PART),
    *(Hook(f"{_WORKER}.{method}", _WHOLE) for method in ("reload_weights", "finish_weight_update")),
    Hook(f"{_CORE}.collective_rpc", _call_workers, ("method",)),
    *(Hook(f"{_CORE}.{method}", _step) for method in ("step", "step_with_batch_queue")),
    Hook(f"{_WORKER}.sleep", updates.before_sleep),
    Hook(f"{_WORKER}.wake_up", _wake_up, ("tags",)),
    Hook(
        f"{_LOADER}.sharded_state_loader:ShardedStateLoader._filter_subtensors", saving.identifying
    ),
    *saving.HOOKS,
    *if_present(
        Hook(f"{_LOADER}.utils:record_metadata_for_reloading", _record_metadata, ("model",)),
        Hook(f"{_LOADER}.reload.direct:record_checkpoint_layout", saving.identifying),
        Hook(f"{_WORKER}._discardable_parameters", saving.identifying),
        Hook(
            "vllm.device_allocator.sleep_mode_backend:CuMemBackend.suspend",
            _suspend,
            ("discardable",),
        ),
        Hook(
            "vllm.distributed.weight_transfer.nccl_engine:NCCLWeightTransferEngine.init_transfer_engine",
            _init_nccl,
        ),
    ),
)
