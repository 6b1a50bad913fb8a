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

# These transfer backends write through the model's loaders. Others may need the weights' storage.
LOADING_TRANSFERS = ("nccl", "ipc")
_IN_PROCESS_EXECUTORS = (None, "uni", "external_launcher")


def conclude(worker: Any) -> None:
    """Ends an update call, where the worker shares a process with its caller."""
    from vllm.distributed import get_tp_group

    executor = worker.parallel_config.distributed_executor_backend
    if NOW.updates or executor not in _IN_PROCESS_EXECUTORS:
        return
    group = get_tp_group()
    own = _take_outcome(worker)
    outcomes = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(outcomes, own, group.cpu_group)
    _raise_if_any_failed(outcomes, lambda call: call(worker))


def _is_in_transfer(worker: Any) -> bool:
    return getattr(worker, "_weight_update_active", False)


def _take_outcome(worker: Any) -> Outcome:
    """A rejection waits for the end of a transfer: until then the model's layers cannot run."""
    return Outcome.take(has_ended=not _is_in_transfer(worker))


def _end_transfer(worker: Any) -> None:
    """Cleans up as the engine does when an update fails, so that the next one can start."""
    updates.LOG.rejected.clear()
    if _is_in_transfer(worker):
        worker._end_weight_update(refresh=False)


def _raise_if_any_failed(outcomes: list[Outcome], on_workers: Original) -> None:
    outcome = Outcome.merge(outcomes)
    NOW.is_gated = outcome.has_lost_writes
    if outcome.failure:
        on_workers(_end_transfer)
        raise RouteError(f"{outcome.failure} {updates.REFUSAL}")
    if outcome.rejection:
        raise RouteError(outcome.rejection)


def _flush_and_take_outcome(worker: Any) -> Outcome:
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
    outcomes = original(core, _flush_and_take_outcome)
    _raise_if_any_failed(outcomes, partial(original, core))
    return result


def _step(original: Original, core: Any) -> Any:
    """Fails all requests while a failed update has left the weights incomplete."""
    if not (NOW.is_gated and core.scheduler.has_unfinished_requests()):
        return original(core)
    from vllm.outputs import RequestError
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
    from vllm.v1.request import RequestStatus

    error = RequestError("weights_incomplete", updates.REFUSAL, True)
    by_client = defaultdict(list)
    for request in core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR):
        output = EngineCoreOutput(request.request_id, [], error=error)
        # `LLM.generate` passes on only these two.
        output.finish_reason = FinishReason.ERROR
        output.stop_reason = updates.REFUSAL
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
    """Waking repacks copies from their unpacked weights, so they need no backup on the host."""
    ours = {copy.data_ptr() for each in store.all_stores() for copy in each.copies()}
    original(backend, ours.union(discardable))


def _record_metadata(original: Original, model: torch.nn.Module) -> None:
    """Shows vLLM plain meta tensors, from which a layerwise reload builds its temporary weights."""
    freed = []
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and freed_tensor.values_of(parameter):
                freed.append((module._parameters, name, parameter))
    for table, name, parameter in freed:
        whole = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        table[name] = freed_tensor.ordinary(parameter, whole)  # type: ignore[assignment]
    original(model)
    for table, name, parameter in freed:
        table[name] = parameter


def _init_nccl(original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
    """A load plan writes into the weights' storage. Without one, the same updates still arrive."""
    original(engine, *args, **kwargs)
    if any(freed_tensor.values_of(parameter) for parameter in engine.model.parameters()):
        engine._plan_metadata = None
        engine._plan_manifest = None


_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_CORE = "vllm.v1.engine.core:EngineCore"
_LOADER = "vllm.model_executor.model_loader"
_PARTIAL_UPDATE = partial(_update, False)
_WHOLE_UPDATE = partial(_update, True)
HOOKS = (
    Hook(f"{_WORKER}.update_weights", _PARTIAL_UPDATE),
    Hook(f"{_WORKER}.reload_weights", _WHOLE_UPDATE),
    Hook(f"{_WORKER}.finish_weight_update", _WHOLE_UPDATE),
    Hook(f"{_CORE}.collective_rpc", _call_workers, ("method",)),
    Hook(f"{_CORE}.step", _step),
    Hook(f"{_CORE}.step_with_batch_queue", _step),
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
