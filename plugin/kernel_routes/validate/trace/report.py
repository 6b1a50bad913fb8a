"""Writes results.jsonl, the traces and summary.json. It creates files, and never replaces one."""

import dataclasses
import json
import uuid
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from kernel_routes import packages
from kernel_routes.validate.trace import environment
from kernel_routes.validate.trace.definitions import digest
from kernel_routes.validate.trace.documents import file_name, inside
from kernel_routes.validate.trace.folder import Contents
from kernel_routes.validate.trace.outcomes import Outcome, diagnostic_verdict, verdict
from kernel_routes.validate.trace.preference import mean_time, prefer
from kernel_routes.validate.trace.runner import Result, Settings
from kernel_routes.validate.trace.workloads import Workload

RESULTS_FILE, SUMMARY_FILE = "results.jsonl", "summary.json"
# flashinfer-bench's status for each cause. Any other is a RUNTIME_ERROR.
_TRACE_STATUS = {
    None: "PASSED",
    "shape": "INCORRECT_SHAPE",
    "dtype": "INCORRECT_DTYPE",
    "load": "COMPILE_ERROR",
    "timeout": "TIMEOUT",
} | dict.fromkeys(
    ("mismatch", "non_finite", "unwritten", "unrepeatable", "mutated_input", "overrun"),
    "INCORRECT_NUMERICAL",
)


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def _append(path: Path, record: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def _solution_summary(result: Result) -> dict[str, Any]:
    outcomes = result.outcomes
    status = verdict(outcomes)
    # The workload to show: the first that failed, or else the first that did not run.
    failed = [i for i, outcome in enumerate(outcomes) if outcome.status == "failed"]
    not_run = [i for i, outcome in enumerate(outcomes) if outcome.status == "not_run"]
    index = (failed or not_run or [0])[0]
    workload = result.problem.workloads[index].uuid if status in ("failed", "partial") else None
    notes = {
        f"{check}: {note}" for o in outcomes for check, note in o.checks.items() if note != "passed"
    }
    return {
        "definition": result.solution.definition,
        "solution": result.solution.name,
        "sha256": result.solution.sha256,
        "status": status,
        "workloads": len(result.problem.workloads),
        "workloads_passed": sum(outcome.cause is None for outcome in outcomes),
        "cause": outcomes[index].cause,
        "stage": outcomes[index].stage,
        "workload": workload,
        "message": outcomes[index].message,
        "diagnostic": diagnostic_verdict(outcomes),
        "diagnostic_message": next(filter(None, (o.diagnostic_message for o in outcomes)), None),
        "notes": sorted(notes),
        "eager_us": mean_time(result, "eager_us"),
        "graph_us": mean_time(result, "graph_us"),
    }


class Report:
    def __init__(self, output: Path, contents: Contents, hardware: Mapping[str, str]) -> None:
        self._output = output
        self._contents = contents
        self._hardware = hardware
        self._versions = environment.versions(p for s in contents.solutions for p in s.packages)
        self._plugin_sha256 = packages.own_digest()  # A thin solution's hash leaves this out.
        self._results: list[Result] = []
        self._started = _now()
        self._tag = uuid.uuid4().hex[:8]
        inside(output, "traces")  # Raises if that is a link out of the folder.
        output.mkdir(parents=True, exist_ok=True)
        (output / RESULTS_FILE).touch(exist_ok=False)

    def add(self, result: Result) -> None:
        self._results.append(result)
        definition = result.problem.definition
        # With the tag, the file can be copied in among a data set's own traces.
        traces = (
            f"traces/{file_name(definition.op_type)}/{file_name(definition.name)}.{self._tag}.jsonl"
        )
        workloads: list[Workload | None] = [*result.problem.workloads] or [None]
        for workload, outcome in zip(workloads, result.outcomes, strict=True):
            _append(self._output / RESULTS_FILE, self._row(result, workload, outcome))
            evaluation = self._evaluation(outcome, result.log)
            if workload and evaluation:
                trace = {
                    "definition": definition.name,
                    "workload": workload.document,
                    "solution": result.solution.name,
                    "evaluation": evaluation,
                }
                _append(inside(self._output, traces), trace)

    def _row(self, result: Result, workload: Workload | None, outcome: Outcome) -> dict[str, Any]:
        return {
            "definition": result.solution.definition,
            "solution": result.solution.name,
            "workload": workload and workload.uuid,
            "axes": workload and workload.axes,
            "status": outcome.status,
            **dataclasses.asdict(outcome),
            "log": result.log if outcome.status == "failed" else None,
            "hardware": self._hardware,
            "versions": self._versions,
            "sha256": {
                "definition": result.problem.definition.sha256,
                "policy": digest(dataclasses.asdict(result.problem.policy)),
                "workload": workload and workload.sha256,
                "solution": result.solution.sha256,
                "kernel-routes": self._plugin_sha256,
            },
        }

    def _evaluation(self, outcome: Outcome, log: str) -> dict[str, Any] | None:
        """None where the format has no status: not run, not timed, or no reference to go by."""
        is_untimed = outcome.cause is None and outcome.eager_us is None
        if outcome.status == "not_run" or outcome.cause == "reference" or is_untimed:
            return None
        status = _TRACE_STATUS.get(outcome.cause, "RUNTIME_ERROR")
        evaluation: dict[str, Any] = {
            "status": status,
            "environment": {"hardware": self._hardware["name"], "libs": self._versions},
            "timestamp": _now(),
            "log": "" if outcome.cause is None else f"{outcome.cause}: {outcome.message}\n{log}",
        }
        if status in ("PASSED", "INCORRECT_NUMERICAL"):
            evaluation["correctness"] = {
                "max_absolute_error": outcome.max_absolute_error,
                "max_relative_error": outcome.max_relative_error,
                "extra": {"cause": outcome.cause, "diagnostic": outcome.diagnostic},
            }
        if outcome.eager_us and outcome.reference_us:
            evaluation["performance"] = {
                "latency_ms": outcome.eager_us / 1000,
                "reference_latency_ms": outcome.reference_us / 1000,
                "speedup_factor": outcome.reference_us / outcome.eager_us,
            }
        return evaluation

    def finish(self, folder: Path | None, settings: Settings) -> dict[str, Any]:
        results = sorted(self._results, key=lambda r: (r.solution.definition, r.solution.name))
        solutions = [_solution_summary(result) for result in results]
        statuses = [solution["status"] for solution in solutions]
        summary = {
            "passed": "failed" not in statuses and set(statuses) != {"not_run"},
            "counts": {s: statuses.count(s) for s in ("passed", "partial", "failed", "not_run")},
            "folder": folder and str(folder),
            "output": str(self._output),
            "started": self._started,
            "finished": _now(),
            "repeats": settings.repeats,
            "hardware": self._hardware,
            "versions": self._versions,
            "kernel_routes_sha256": self._plugin_sha256,
            "solutions": solutions,
            "definitions_without_solutions": self._contents.unsolved,
            "preferred": {
                name: {settings.arch: prefer([r for r in results if r.solution.definition == name])}
                for name in self._contents.problems
            },
        }
        with (self._output / SUMMARY_FILE).open("x", encoding="utf-8") as file:
            file.write(json.dumps(summary, indent=2) + "\n")
        return summary
