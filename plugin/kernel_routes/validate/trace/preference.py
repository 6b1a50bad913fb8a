"""Chooses a definition's preferred solution, and gives the evidence."""

import statistics
from collections.abc import Sequence
from typing import Any

from kernel_routes.validate.trace.outcomes import diagnostic_verdict, verdict
from kernel_routes.validate.trace.runner import Result

_FLOOR_US = 1.0  # Shorter times are noise, and an empty workload's would swamp a geometric mean.


def mean_time(result: Result, kind: str) -> float | None:
    """The geometric mean of `eager_us` or `graph_us` over the passed workloads, if all have it."""
    times = [getattr(outcome, kind) for outcome in result.outcomes if outcome.cause is None]
    if not times or None in times:
        return None
    return statistics.geometric_mean(max(time, _FLOOR_US) for time in times)


def prefer(results: Sequence[Result]) -> dict[str, Any]:
    """Takes the results of one definition."""
    eligible = [result for result in results if verdict(result.outcomes) == "passed"]
    all_graphed = bool(eligible) and all(mean_time(result, "graph_us") for result in eligible)
    basis = "graph_us" if all_graphed else "eager_us"
    eligible.sort(key=lambda result: (mean_time(result, basis), result.solution.name))
    candidates = [
        {
            "solution": result.solution.name,
            "sha256": result.solution.sha256,
            "diagnostic": diagnostic_verdict(result.outcomes),
            "mean_us": mean_time(result, basis),
            "workloads_us": {
                workload.uuid: getattr(outcome, basis)
                for workload, outcome in zip(result.problem.workloads, result.outcomes, strict=True)
            },
        }
        for result in eligible
    ]
    verdicts = {result.solution.name: verdict(result.outcomes) for result in results}
    return {
        "solution": eligible[0].solution.name if eligible else None,
        "basis": basis,
        "candidates": candidates,
        "not_eligible": {name: status for name, status in verdicts.items() if status != "passed"},
    }
