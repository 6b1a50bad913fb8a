"""exhaustion.py in vLLM. A worker marks a step's output, and the scheduler acts on the mark."""

import copy
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from kernel_routes.engines import registration
from kernel_routes.engines.hooks import Hook
from kernel_routes.layers.attention.paged import PagedAttention
from kernel_routes.layers.attention.vllm_hooks import attention_of
from kernel_routes.routes.packed_kv import exhaustion
from kernel_routes.routes.packed_kv.exhaustion import Outcome

Original = Callable[..., Any]
_DROPPED_STEPS = "_kernel_routes_dropped_steps"
_ERROR_CODE = "kv_overflow_exhausted"
_RELAY_TAG = 0x4B56  # Keeps our messages between stages apart from vLLM's.

_workers: "weakref.WeakKeyDictionary[Any, _WorkerState]" = weakref.WeakKeyDictionary()
_attentions: "weakref.WeakSet[PagedAttention]" = weakref.WeakSet()
_cores: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _WorkerState:
    def __init__(self) -> None:
        self.outcome = Outcome.FINE  # Of the step that awaits its sampling.
        self.sends: deque[Any] = deque()


def unsupported_reason(config: Any) -> str | None:
    from vllm.v1.core.sched.scheduler import Scheduler

    scheduler = config.scheduler_config.get_scheduler_cls()
    if not issubclass(scheduler, Scheduler):
        return f"{scheduler.__name__} is not vLLM's scheduler, and could serve lost slots"
    return None


def prepare(attention: PagedAttention) -> None:
    from vllm.distributed import get_tp_group

    exhaustion.prepare(attention, get_tp_group(), registration.logger("vllm"))
    _attentions.add(attention)


def _packed_attention_of(worker: Any) -> PagedAttention | None:
    attention = attention_of(worker.vllm_config)
    return attention if attention and attention.is_packed else None


def _relay(state: _WorkerState, outcome: Outcome) -> Outcome:
    """Only the last stage's output reaches the scheduler, so each stage tells the next."""
    from vllm.distributed import get_pp_group

    stages = get_pp_group()
    message = torch.tensor(0, device="cpu")
    if not stages.is_first_rank:
        dist.recv(message, stages.prev_rank, stages.cpu_group, _RELAY_TAG)
    outcome = max(outcome, Outcome(int(message)))
    if stages.is_last_rank:
        return outcome
    message.fill_(outcome)
    state.sends.append(dist.isend(message, stages.next_rank, stages.cpu_group, _RELAY_TAG))
    if len(state.sends) > 2 * stages.world_size:  # No more steps than that are in flight.
        state.sends.popleft().wait()
    return Outcome.FINE


def _marked(output: Any, outcome: Outcome) -> Any:
    if outcome is Outcome.FINE or output is None:
        return output
    if hasattr(output, "get_output"):  # It is still on its way from the device.
        get_output = output.get_output
        output.get_output = lambda: _marked(get_output(), outcome)
        return output
    output = copy.copy(output)  # Empty outputs are one shared object.
    output.kv_connector_output = outcome  # It is free, since the route declines connectors.
    return output


def _execute_model(original: Original, worker: Any, scheduler_output: Any) -> Any:
    output = original(worker, scheduler_output)
    attention = _packed_attention_of(worker)
    if attention is None or not scheduler_output.total_num_scheduled_tokens:
        return output
    if worker not in _workers:
        _workers[worker] = _WorkerState()
    state = _workers[worker]
    state.outcome = exhaustion.outcome_of_step(attention)
    if worker.parallel_config.pipeline_parallel_size > 1:
        state.outcome = _relay(state, state.outcome)
    return _marked(output, state.outcome)


def _sample_tokens(original: Original, worker: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(worker, *args, **kwargs)
    attention = _packed_attention_of(worker)
    if attention is None or worker not in _workers:
        return output
    of_draft = exhaustion.outcome_of_step(attention)
    return _marked(output, max(_workers[worker].outcome, of_draft))


def _reset_pools(attention: PagedAttention) -> None:
    for pool in attention.pools.values():
        pool.reset()


def _drop_cache(original: Original, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Before sleep, and before the real cache replaces the one that vLLM profiled with."""
    if attention := _packed_attention_of(worker):
        _reset_pools(attention)
    return original(worker, *args, **kwargs)


def _unmap(original: Original, buffer: Any) -> Any:
    """The cache's tensors outlive their memory, so no entry may be left that points there."""
    addresses = range(buffer.base_ptr, buffer.base_ptr + buffer.capacity_bytes)
    for attention in _attentions:  # The process may hold other engines.
        if any(cache.slots.data_ptr() in addresses for cache in exhaustion.caches_of(attention)):
            _reset_pools(attention)
    return original(buffer)


def _empty_worker(worker: Any) -> set[int]:
    """It runs after every step that is in flight, and returns the blocks that had lost slots."""
    from vllm.distributed import get_tp_group

    attention = _packed_attention_of(worker)
    if attention is None:
        return set()
    pages = worker.model_runner.kv_cache_config.num_blocks
    blocks: set[int] = set()
    for cache in exhaustion.caches_of(attention):
        page_size = cache.slots.shape[2]
        blocks.update(slot // page_size for slot in exhaustion.lost_slots_of(cache, pages))
    exhaustion.empty_cache(attention, pages)
    return exhaustion.union_over_ranks(blocks, get_tp_group())


def _empty_workers(scheduler: Any) -> set[int]:
    (core,) = (each for each in _cores if getattr(each, "scheduler", None) is scheduler)
    in_flight = [scheduler_output for _, scheduler_output, _ in core.batch_queue or ()]
    if core.deferred_step is not None:
        in_flight.append(core.deferred_step[0])
    setattr(scheduler, _DROPPED_STEPS, in_flight)
    return set().union(*core.model_executor.collective_rpc(_empty_worker))


def _requests_that_lost_slots(scheduler: Any, scheduler_output: Any, blocks: set[int]) -> list[Any]:
    found = []
    for request in scheduler.running:
        groups = scheduler.kv_cache_manager.get_block_ids(request.request_id)
        if not all(blocks.isdisjoint(group) for group in groups):
            found.append(request)
    # If they have let go of those blocks since, any of the step's requests may be the one.
    scheduled = scheduler_output.num_scheduled_tokens
    return found or [each for each in scheduler.running if each.request_id in scheduled]


def _start_again(scheduler: Any, scheduler_output: Any) -> None:
    from vllm.outputs import RequestError

    lost = _requests_that_lost_slots(scheduler, scheduler_output, _empty_workers(scheduler))
    failed = exhaustion.requests_to_fail({each: each.num_computed_tokens for each in lost})
    retried = len(scheduler.running) - len(failed)
    # A session that waits for more input holds its blocks, and cannot be preempted.
    for request in set(scheduler.requests.values()) - set(scheduler.running):
        if request.num_computed_tokens:
            scheduler.kv_cache_manager.free(request)
            failed.append(request)
        if request.num_stale_output_tokens:  # It was preempted with a step in flight.
            request.drop_stale_output = True
    scheduler.reset_prefix_cache(reset_running_requests=True)
    error = RequestError(_ERROR_CODE, exhaustion.REQUEST_ERROR)
    for request in failed:
        # `update_from_output` fails the requests in this table, whatever put them there.
        scheduler.grammar_compile_error_reqs[request.request_id] = error
    registration.logger("vllm").warning(exhaustion.WARNING, retried, len(failed))


def _with_stop_reasons(outputs: dict[int, Any]) -> dict[int, Any]:
    """Offline, `LLM` passes on a request's stop reason, and not its error."""
    for of_client in outputs.values():
        for output in of_client.outputs:
            if output.error is not None and output.error.code == _ERROR_CODE:
                output.stop_reason = output.error.message
    return outputs


def _update_from_output(
    original: Original, scheduler: Any, scheduler_output: Any, model_runner_output: Any
) -> Any:
    outcome = model_runner_output.kv_connector_output
    if not isinstance(outcome, Outcome):
        return original(scheduler, scheduler_output, model_runner_output)
    model_runner_output.kv_connector_output = None
    is_dropped = any(step is scheduler_output for step in getattr(scheduler, _DROPPED_STEPS, ()))
    if outcome is Outcome.LOST_SLOTS and not is_dropped:
        _start_again(scheduler, scheduler_output)
        return _with_stop_reasons(original(scheduler, scheduler_output, model_runner_output))
    outputs = original(scheduler, scheduler_output, model_runner_output)
    if outcome is Outcome.CROWDED and not scheduler.requests and scheduler.reset_prefix_cache():
        _empty_workers(scheduler)
    return outputs


def _start_core(original: Original, core: Any, *args: Any, **kwargs: Any) -> Any:
    _cores.add(core)
    return original(core, *args, **kwargs)


def _hook(target: str, wrapper: Original, *parameters: str) -> Hook:
    """Older releases, which are declined, may lack the target."""
    return Hook(f"vllm.{target}", wrapper, parameters, optional=True, is_imported_late=True)


HOOKS = (
    _hook("v1.worker.gpu_worker:Worker.execute_model", _execute_model, "scheduler_output"),
    _hook("v1.worker.gpu_worker:Worker.sample_tokens", _sample_tokens),
    _hook("v1.worker.gpu_worker:Worker.sleep", _drop_cache),
    _hook("v1.worker.gpu_worker:Worker.initialize_from_config", _drop_cache),
    _hook("utils.extensible_tensor:ExtensibleTensor.release_physical", _unmap),
    _hook("v1.engine.core:EngineCore._initialize_kv_caches", _start_core),
    _hook(
        "v1.core.sched.scheduler:Scheduler.update_from_output",
        _update_from_output,
        "scheduler_output",
        "model_runner_output",
    ),
)
