"""exhaustion.py in SGLang. Each rank has a scheduler, and all act between the same two steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from kernel_routes.engines import registration
from kernel_routes.engines.hooks import Hook
from kernel_routes.layers.attention.paged import PagedAttention
from kernel_routes.layers.attention.sglang_hooks import packed_attention_of
from kernel_routes.routes.packed_kv import exhaustion
from kernel_routes.routes.packed_kv.exhaustion import Outcome

Original = Callable[..., Any]
_TROUBLE = "_kernel_routes_trouble"


@dataclass
class _Trouble:
    """What a step found, for the scheduler to act on before it plans the next."""

    outcome: Outcome
    result: Any
    failed: list[Any] = field(default_factory=list)
    held_batch: Any = None  # Without overlap: the step's batch, whose result is not yet processed.


def _tp_group() -> Any:
    from sglang.srt.runtime_context import get_parallel

    return get_parallel().tp_group


def unsupported_reason() -> str | None:
    from sglang.srt.runtime_context import get_parallel

    if get_parallel().pp_size > 1:
        return "the server uses pipeline parallelism, whose stages cannot drop a step together"
    return None


def prepare(attention: PagedAttention) -> None:
    from sglang.srt.runtime_context import get_schedule

    schedule = get_schedule()
    is_chunked = (schedule.chunked_prefill_size or 0) > 0
    step_tokens = schedule.chunked_prefill_size if is_chunked else schedule.max_prefill_tokens
    attention.preallocate_overflow(step_tokens)
    exhaustion.prepare(attention, _tp_group(), registration.logger("sglang"))


def _packed_attention_of(scheduler: Any) -> PagedAttention | None:
    return packed_attention_of(scheduler.tp_worker.model_runner.model)


def _rows_that_lost_slots(scheduler: Any, attention: PagedAttention, batch: Any) -> set[int]:
    from kernel_routes.layers.attention.sglang_tables import TableBuilder

    tables = TableBuilder(scheduler.tp_worker.model_runner)
    lost: set[int] = set()
    lost_in_windows: set[int] = set()
    for layer, cache in zip(
        attention.layers.values(), exhaustion.caches_of(attention), strict=True
    ):
        found = lost_in_windows if layer.shape.window else lost
        found.update(exhaustion.lost_slots_of(cache, len(cache.slots)))
    rows = set()
    for row, request in enumerate(batch.reqs):
        table = scheduler.req_to_token_pool.req_to_token
        slots = table[request.kv.req_pool_idx, : request.kv.kv_allocated_len].long()
        window_slots = tables.window_slots(slots)
        if window_slots is None:
            window_slots = slots
        if lost.intersection(slots.tolist()) or lost_in_windows.intersection(window_slots.tolist()):
            rows.add(row)
    return exhaustion.union_over_ranks(rows, _tp_group())


def _run_batch(original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(scheduler, batch, *args, **kwargs)
    attention = _packed_attention_of(scheduler)
    if attention is None:
        return result
    outcome = exhaustion.outcome_of_step(attention)
    trouble = None if outcome is Outcome.FINE else _Trouble(outcome, result)
    setattr(scheduler, _TROUBLE, trouble)
    if trouble and outcome is Outcome.LOST_SLOTS:
        # If they have let go of those slots already, any of the step's requests may be the one.
        rows = _rows_that_lost_slots(scheduler, attention, batch) or range(len(batch.reqs))
        lost = (batch.reqs[row] for row in sorted(rows))
        lengths = {request: request.kv.kv_allocated_len for request in lost}
        trouble.failed = exhaustion.requests_to_fail(lengths)
    return result


def _process_batch_result(original: Original, scheduler: Any, batch: Any, result: Any) -> Any:
    trouble = getattr(scheduler, _TROUBLE, None)
    if trouble and trouble.outcome is Outcome.LOST_SLOTS and trouble.result is result:
        trouble.held_batch = batch
        return None
    return original(scheduler, batch, result)


def _fail(scheduler: Any, request: Any) -> None:
    from sglang.srt.managers.req_types import FINISH_ABORT

    reason = FINISH_ABORT(exhaustion.REQUEST_ERROR, HTTPStatus.SERVICE_UNAVAILABLE)
    scheduler.request_retirer.abort(request, reason=reason, finished_reason=reason.to_json())


def _start_again(scheduler: Any, trouble: _Trouble) -> None:
    """SGLang drops a step's results for the requests that were retracted while it ran."""
    queued = len(scheduler.waiting_queue)
    scheduler._retract_batches([(scheduler.running_batch, scheduler.last_batch)])
    if trouble.held_batch is not None:
        scheduler.process_batch_result(trouble.held_batch, trouble.result)
    else:
        step = scheduler.inflight_steps.popleft()
        scheduler.process_batch_result(step.batch, step.result)
    # A session's request may wait with its KV, which it cannot compute again.
    waiting = scheduler.waiting_queue
    failed = [each for each in waiting if each in trouble.failed or each.kv.holds_kv]
    for request in failed:
        _fail(scheduler, request)
    retried = max(len(waiting) - queued, 0)
    registration.logger("sglang").warning(exhaustion.WARNING, retried, len(failed))


def _is_idle(scheduler: Any) -> bool:
    """By what is the same on every rank."""
    return not scheduler.last_batch and not any(scheduler.request_lists().values())


def _ingest_requests(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    trouble = getattr(scheduler, _TROUBLE, None)
    if trouble and (trouble.outcome is Outcome.LOST_SLOTS or _is_idle(scheduler)):
        setattr(scheduler, _TROUBLE, None)
        if trouble.outcome is Outcome.LOST_SLOTS:
            _start_again(scheduler, trouble)
        scheduler.flush_cache(empty_cache=False, pp_all_idle=True)  # Even though requests wait.
        attention = _packed_attention_of(scheduler)
        assert attention is not None
        exhaustion.empty_cache(attention)
    return original(scheduler, *args, **kwargs)


def _hook(method: str, wrapper: Original, *parameters: str) -> Hook:
    """Older releases, which are declined, may lack the target."""
    target = f"sglang.srt.managers.scheduler:Scheduler.{method}"
    return Hook(target, wrapper, parameters, optional=True, is_imported_late=True)


HOOKS = (
    _hook("run_batch", _run_batch, "batch"),
    _hook("process_batch_result", _process_batch_result, "batch", "result"),
    _hook("ingest_requests", _ingest_requests),
)
