"""Sets SGLang's gauges again every few seconds, since the overflow pool's change as it serves."""

import time
from collections.abc import Callable
from typing import Any

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.session import session_of
from kernel_routes.layers.attention.sglang_hooks import packed_attention_of

_INTERVAL_SECONDS = 10
_DUE_AT = "_kernel_routes_metrics_due_at"


def _between_steps(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    now = time.monotonic()
    if now >= getattr(scheduler, _DUE_AT, 0):
        setattr(scheduler, _DUE_AT, now + _INTERVAL_SECONDS)
        runner = scheduler.tp_worker.model_runner
        session = session_of(runner)
        if session and packed_attention_of(runner.model):
            session.on_change()
    return original(scheduler, *args, **kwargs)


_TARGET = "sglang.srt.managers.scheduler:Scheduler.ingest_requests"
HOOKS = (Hook(_TARGET, _between_steps, optional=True, is_imported_late=True),)
