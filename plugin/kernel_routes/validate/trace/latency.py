"""Times a call eagerly and, on a GPU, in a prepared graph."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch

from kernel_routes.validate import timing
from kernel_routes.validate.trace.calls import Call, synchronize
from kernel_routes.validate.trace.checks import judge
from kernel_routes.validate.trace.outcomes import Outcome, describe

_EAGER_CALLS = 21
_EAGER_SECONDS = 0.02
_GRAPH_CALLS = 4
_REPLAYS = 7


def _eager_microseconds(call: Call) -> float:
    """By the host's clock, from the call until the device is idle."""
    seconds: list[float] = []
    call()
    synchronize(call.case.device)
    while len(seconds) < _EAGER_CALLS and sum(seconds) < _EAGER_SECONDS:
        start = time.perf_counter()
        call()
        synchronize(call.case.device)
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds)


def _replay_microseconds(work: Callable[[], object]) -> float:
    graph = timing.capture_calls(lambda _: work(), _GRAPH_CALLS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:  # The first replay, which uploads the graph, comes before the first mark.
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return timing.median_microseconds(itertools.pairwise(marks), _GRAPH_CALLS)


def _graph_microseconds(call: Call) -> float:
    """Before each call, a read of twice L2's size evicts the inputs. Its time is taken off."""
    rows = 2 * torch.cuda.get_device_properties().L2_cache_size // 16384 + 1
    filler = torch.zeros(rows, 4096, dtype=torch.float32, device="cuda")
    filler.sum(dim=1)
    flushed = _replay_microseconds(lambda: (filler.sum(dim=1), call()))
    return max(flushed - _replay_microseconds(lambda: filler.sum(dim=1)), 0.0)


def _time_graph(call: Call, outcome: Outcome) -> None:
    try:
        # A sync is found before capture, where it does no harm. This also warms the new stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph, result = timing.capture(call)
    except Exception as error:
        torch.cuda.synchronize()  # Raises again if this was a fault on the GPU.
        outcome.checks["graph"] = f"not captured: {describe(error)}"
        return
    outputs = call.outputs(result)
    with torch.inference_mode():  # In which the solution may have made them.
        for output in outputs.values():
            output.zero_()  # So that only the replay can make them right.
    call.restore_inputs()
    graph.replay()
    judge(outputs, call.case, outcome)
    outcome.checks["graph"] = "passed"
    outcome.graph_us = _graph_microseconds(call)


def measure(call: Call, outcome: Outcome) -> None:
    outcome.stage = "timing"
    outcome.eager_us = _eager_microseconds(call)
    if call.case.device != "cpu":
        outcome.stage = "graph"
        with torch.cuda.stream(torch.cuda.Stream()):
            _time_graph(call, outcome)
        torch.cuda.synchronize()
    outcome.stage = None
