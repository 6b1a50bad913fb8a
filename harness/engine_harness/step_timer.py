"""Times one of a worker's steps on request, on the host or on the GPU.

The two are measured in separate steps, since the profiler slows the host. Requests and answers are
files in the folder HARNESS_STEP_TIMER.
"""

import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from kernel_routes.engines.hooks import Hook

Clock = Literal["host", "gpu"]
Span = tuple[str, float, float]  # A kernel's name, start and end.
HOST = "host"


def ask(folder: Path, clock: Clock) -> None:
    """For the next step that has any tokens."""
    (folder / "answer").unlink(missing_ok=True)
    (folder / "request").write_text(clock)


def answer(folder: Path, tokens: int) -> dict[str, float]:
    """Microseconds: of each kernel, or of `HOST`."""
    found = json.loads((folder / "answer").read_text())
    if found["tokens"] != tokens:
        raise RuntimeError(f"The step took {found['tokens']} of the prompt's {tokens} tokens.")
    return found["microseconds"]


def busy_times(spans: Iterable[Span]) -> dict[str, float]:
    """Each moment counts once, for the running kernel that ends first. Idle time counts for none.

    Under PDL a kernel starts early and waits, so its own duration would count that time twice.
    """
    times = Counter[str]()
    waiting = sorted(spans, key=lambda span: span[1], reverse=True)
    moments = sorted({moment for _, *both in waiting for moment in both})
    running: list[tuple[float, str]] = []
    for now, later in itertools.pairwise(moments):
        while waiting and waiting[-1][1] <= now:
            name, _, end = waiting.pop()
            running.append((end, name))
        running = [each for each in running if each[0] > now]
        if running:
            times[min(running)[1]] += later - now
    return dict(times)


def _on_host(step: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    started = time.perf_counter()
    result = step()
    return result, {HOST: 1e6 * (time.perf_counter() - started)}


def _on_gpu(step: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        result = step()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    return result, busy_times((e.name, e.time_range.start, e.time_range.end) for e in events)


def _timed(step: Callable[[], Any], tokens: int) -> Any:
    folder = Path(os.environ["HARNESS_STEP_TIMER"])
    request = folder / "request"
    if not tokens or not request.exists():
        return step()
    measure = _on_host if request.read_text() == HOST else _on_gpu
    request.unlink()
    result, microseconds = measure(step)
    (folder / "answer").write_text(json.dumps({"tokens": tokens, "microseconds": microseconds}))
    return result


def _vllm_step(original: Callable[..., Any], worker: Any, scheduler_output: Any) -> Any:
    tokens = scheduler_output.total_num_scheduled_tokens
    return _timed(partial(original, worker, scheduler_output), tokens)


def _sglang_step(original: Callable[..., Any], worker: Any, batch: Any, **options: Any) -> Any:
    tokens = batch.extend_num_tokens if batch.forward_mode.is_extend() else 0
    return _timed(partial(original, worker, batch, **options), tokens)


HOOKS = {
    "vllm": Hook("vllm.v1.worker.gpu_worker:Worker.execute_model", _vllm_step),
    "sglang": Hook(
        "sglang.srt.managers.tp_worker:TpModelWorker.forward_batch_generation", _sglang_step
    ),
}
