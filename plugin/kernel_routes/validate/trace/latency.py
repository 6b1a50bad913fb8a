"""Times a call eagerly and, on a GPU, in a captured CUDA graph."""

import statistics
import time

import torch

from kernel_routes.autotune import timer
from kernel_routes.validate.trace.calls import Call, synchronize
from kernel_routes.validate.trace.checks import judge
from kernel_routes.validate.trace.outcomes import Outcome, describe

_EAGER_CALLS = 21
_EAGER_SECONDS = 0.02
_GRAPH_CALLS = 4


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


def _time_graph(call: Call, outcome: Outcome) -> None:
    try:
        # A sync is found before capture, where it does no harm. This also warms the new stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph, result = timer.capture(call)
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
    _, without_overlap = timer.time_all({"": lambda _: call()}, 1, _GRAPH_CALLS, evicts=True)
    outcome.graph_us = max(without_overlap[""], 0.0)


def measure(call: Call, outcome: Outcome) -> None:
    outcome.stage = "timing"
    outcome.eager_us = _eager_microseconds(call)
    if call.case.device != "cpu":
        outcome.stage = "graph"
        with torch.cuda.stream(torch.cuda.Stream()):
            _time_graph(call, outcome)
        torch.cuda.synchronize()
    outcome.stage = None
