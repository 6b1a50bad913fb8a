"""Takes solutions through three phases: references, checks, and then timing, one at a time."""

import functools
import itertools
import shutil
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernel_routes.validate.trace import jobs
from kernel_routes.validate.trace.folder import Contents, Problem
from kernel_routes.validate.trace.outcomes import Fault, Outcome, verdict
from kernel_routes.validate.trace.solutions import Solution, unsupported_reason
from kernel_routes.validate.trace.workers import Job, Worker, close_all, run_jobs

# A checked solution keeps its process, and so its CUDA context, until it has been timed.
_PROCESSES_PER_JOB = 3


@dataclass(frozen=True)
class Settings:
    device: str
    arch: str
    jobs: int
    repeats: int
    timeout: float


@dataclass
class Result:
    problem: Problem
    solution: Solution
    outcomes: list[Outcome] = field(default_factory=list)  # By workload. Never empty at the end.
    log: str = ""


def _pending(outcomes: list[Outcome]) -> jobs.Pending:
    return [(index, outcome) for index, outcome in enumerate(outcomes) if outcome.cause is None]


def _collect(worker: Worker, outcomes: list[Outcome]) -> None:
    """Puts a job's steps in place of the outcomes that it was given."""
    fault = worker.fault
    for (index, outcome), step in itertools.zip_longest(_pending(outcomes), worker.steps):
        if step is None and fault is not None:
            step = outcome.stop(fault)
            fault = Fault("not_reached", "the process ended on an earlier workload")
        outcomes[index] = step


def _blame_reference(outcome: Outcome) -> None:
    if outcome.cause == "missing_blob":
        return
    if outcome.cause not in (None, "missing_dependency"):
        outcome.cause = "reference"
    if outcome.cause is not None:
        outcome.stage = "reference"


def _why_not_runnable(result: Result, arch: str) -> Fault | None:
    if result.problem.definition.reference is None:
        return Fault("no_reference", "the definition has no reference")
    if not result.problem.workloads:
        return Fault("no_workloads", "the definition has no workloads")
    return unsupported_reason(result.solution, arch)


class Runner:
    def __init__(self, settings: Settings, scratch: Path, progress: Callable[[str], None]) -> None:
        self._settings = settings
        self._scratch = scratch
        self._progress = progress
        self._numbers = itertools.count()
        self._workers: list[Worker] = []
        self._benches: dict[str, jobs.Bench] = {}
        self._references: dict[str, list[Outcome]] = {}

    def run(self, contents: Contents) -> Generator[Result, None, None]:
        """Yields each solution's result as soon as it is final."""
        runnable = []
        for solution in contents.solutions:
            result = Result(contents.problems[solution.definition], solution)
            if fault := _why_not_runnable(result, self._settings.arch):
                result.outcomes = [
                    Outcome().stop(fault) for _ in range(len(result.problem.workloads) or 1)
                ]
                yield result
            else:
                runnable.append(result)
        size = _PROCESSES_PER_JOB * self._settings.jobs
        for start in range(0, len(runnable), size):
            batch = runnable[start : start + size]
            try:
                self._compute_references({r.solution.definition: r.problem for r in batch})
                yield from self._check_and_time(batch)
            finally:
                close_all(self._workers)
                self._workers.clear()

    def _new_worker(self) -> Worker:
        self._workers.append(Worker(self._scratch / f"{next(self._numbers)}.log"))
        return self._workers[-1]

    def _compute_references(self, problems: dict[str, Problem]) -> None:
        settings = self._settings
        for name in self._benches.keys() - problems.keys():
            shutil.rmtree(self._benches.pop(name).scratch, ignore_errors=True)
        names: dict[Worker, str] = {}
        work: dict[Worker, Job] = {}
        for name in sorted(problems.keys() - self._benches.keys()):
            scratch = self._scratch / str(next(self._numbers))
            scratch.mkdir()
            bench = jobs.Bench(problems[name], settings.device, scratch, settings.repeats)
            outcomes = [
                Outcome().stop(Fault("missing_blob", each.absent)) if each.absent else Outcome()
                for each in problems[name].workloads
            ]
            self._benches[name] = bench
            self._references[name] = outcomes
            worker = self._new_worker()
            names[worker] = name
            work[worker] = functools.partial(jobs.compute_references, bench, _pending(outcomes))
        for worker in run_jobs(work, settings.jobs, settings.timeout):
            worker.kill()
            outcomes = self._references[names[worker]]
            _collect(worker, outcomes)
            for outcome in outcomes:
                _blame_reference(outcome)
            self._progress(f"computed the reference of {names[worker]}")
        close_all(work)

    def _phase(
        self, job: Callable[..., Iterator[Outcome]], results: dict[Worker, Result], at_once: int
    ) -> Iterator[tuple[Worker, Result]]:
        work: dict[Worker, Job] = {
            worker: functools.partial(
                job, self._benches[r.solution.definition], _pending(r.outcomes), r.solution
            )
            for worker, r in results.items()
        }
        for worker in run_jobs(work, at_once, self._settings.timeout):
            _collect(worker, results[worker].outcomes)
            results[worker].log = worker.log_tail()
            yield worker, results[worker]

    def _check_and_time(self, batch: list[Result]) -> Iterator[Result]:
        for result in batch:
            references = self._references[result.solution.definition]
            result.outcomes = [replace(outcome, checks={}) for outcome in references]
        results = {self._new_worker(): result for result in batch}
        for worker, result in self._phase(jobs.check_solution, results.copy(), self._settings.jobs):
            self._progress(f"checked {result.solution.name}: {verdict(result.outcomes)}")
            if verdict(result.outcomes) in ("failed", "not_run"):  # A wrong kernel gets no time.
                worker.close()
                yield results.pop(worker)
        for _, result in self._phase(jobs.time_solution, results, 1):
            self._progress(f"timed {result.solution.name}")
            yield result
