"""What became of one solution on one workload."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# The causes that say nothing of whether a solution is right.
_NOT_RUN = {
    "language",
    "hardware",
    "missing_dependency",
    "missing_blob",
    "unsupported",
    "no_reference",
    "no_workloads",
    "not_reached",
}


class Fault(Exception):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause
        self.message = message


@dataclass
class Outcome:
    cause: str | None = None  # None for a pass.
    stage: str | None = None  # The check that was under way when it stopped.
    message: str | None = None
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    diagnostic: str | None = None  # passed or failed, if the policy has one.
    diagnostic_message: str | None = None
    checks: dict[str, str] = field(default_factory=dict)  # Of the checks that may not apply.
    eager_us: float | None = None
    graph_us: float | None = None
    reference_us: float | None = None

    @property
    def status(self) -> str:
        if self.cause is None:
            return "passed"
        return "not_run" if self.cause in _NOT_RUN else "failed"

    def stop(self, fault: Fault) -> "Outcome":
        self.cause = fault.cause
        self.message = fault.message
        self.eager_us = self.graph_us = None
        if self.diagnostic == "passed":
            self.diagnostic = None
        return self


def verdict(outcomes: Sequence[Outcome]) -> str:
    """A solution's status, over all its workloads."""
    statuses = {outcome.status for outcome in outcomes}
    if "failed" in statuses:
        return "failed"
    return statuses.pop() if len(statuses) == 1 else "partial"


def diagnostic_verdict(outcomes: Sequence[Outcome]) -> str | None:
    found = {outcome.diagnostic for outcome in outcomes}
    return next((status for status in ("failed", "passed") if status in found), None)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]
