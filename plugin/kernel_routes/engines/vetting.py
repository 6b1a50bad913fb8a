"""Calibration and the self-check in one worker, with one outcome for all ranks."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from kernel_routes import __version__, envs
from kernel_routes.autotune import benchmark, decision, report, self_check
from kernel_routes.autotune.benchmark import Benchmark, Record, Source
from kernel_routes.autotune.decision import Verdict
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.comm.agreement import UnavailableError, on_every_rank
from kernel_routes.engines.place import Place
from kernel_routes.errors import RouteError
from kernel_routes.weights import round_trip
from kernel_routes.weights.activity import NOW
from kernel_routes.weights.temporaries import outside_pools

T = TypeVar("T")


def _everywhere(groups: Sequence[Any], step: Callable[[], T]) -> list[T]:
    """Each rank's result, or on each a RouteError. Every group in turn reaches more ranks."""
    if not groups:
        return [step()]
    try:
        results = on_every_rank(groups[-1], partial(_everywhere, groups[:-1], step))
    except UnavailableError as error:
        raise RouteError(str(error)) from None
    return [result for of_group in results for result in of_group]


def require_round_trips() -> None:
    for name in NOW.mispacked:
        raise self_check.failure(name, round_trip.FAILURE)


class Vetting:
    """Every rank must make the same calls, whatever its own layers and routes."""

    def __init__(self, engine: str, device: torch.device, log: logging.Logger) -> None:
        self._engine, self._log = engine, log
        self._device = torch.empty(0, device=device).device  # Another thread needs its index.
        self.checks = envs.is_on(envs.SELF_CHECK, on_gpu=device.type == "cuda")
        self.calibrates = envs.is_on(envs.CALIBRATE, on_gpu=device.type == "cuda")
        self.verdicts: dict[str, dict[str, Verdict]] = {}  # By route and shape.
        self.passed: dict[SelfTest, str] = {}  # With the route that asked.
        self.has_used_scratch = False

    def _on_scratch(self, what: str, work: Callable[[], T]) -> T:
        self.has_used_scratch = True
        try:
            return outside_pools(self._device, work)
        except RouteError:
            raise
        except Exception as error:  # A kernel that is wrong, or a full GPU, may fail in any way.
            self._log.exception("%s ended in an error.", what)
            raise RouteError(f"{what} ended in {type(error).__name__}: {error}") from error

    def _hold(self, wanted: Sequence[Benchmark]) -> dict[str, Record]:
        setting = benchmark.describe(self._device, self._engine)
        return benchmark.hold(wanted, self._device, setting)

    def calibrate(self, route: str, place: Place, find: Callable[[], Iterable[Benchmark]]) -> None:
        """Raises RouteError if there were shapes to time, and the route won none."""
        wanted: dict[str, Benchmark] = {}
        own: dict[str, Record] = {}

        def step() -> dict[str, Record]:
            wanted.update((benchmark.label, benchmark) for benchmark in find())
            if wanted:
                own.update(self._on_scratch("Calibration", partial(self._hold, [*wanted.values()])))
            return own

        records = benchmark.agreed(_everywhere(place.groups, step))
        verdicts = self.verdicts[route] = {
            label: decision.decide(r.round.times for r in records.values() if r.label == label)
            for label in dict.fromkeys(record.label for record in records.values())
        }
        own = {key: records[key] for key in own}
        for record in own.values():
            if use_tiles := wanted[record.label].use_tiles:
                best = {
                    tokens: decision.best(timings) for tokens, timings in record.round.times.items()
                }
                use_tiles(self._device, {n: t for n, t in best.items() if t != decision.DEFAULT})
        lost = [record for key, record in own.items() if not benchmark.keep(key, record)]
        if own and place.leads_stage:
            self._tell(route, [*own.values()], lost)
        if verdicts and all(verdict.why_not for verdict in verdicts.values()):
            label, verdict = next(iter(verdicts.items()))
            raise RouteError(f"it won on no shape of this model; on {label}, {verdict.why_not}")

    def _tell(self, route: str, records: Sequence[Record], lost: Sequence[Record]) -> None:
        setting = benchmark.describe(self._device, self._engine)
        title = f"kernel-routes {__version__} calibrated {route} on {setting}"
        self._log.info("%s", report.render(title, records, self.verdicts[route]))
        if lost:
            is_busy = any(record.source is Source.UNSTEADY for record in lost)
            cause = f"{envs.CACHE_DIR.name} is off, or its folder cannot be written"
            self._log.warning(
                "The timings of %d shapes were not cached, so the next start may choose "
                "otherwise: %s.",
                len(lost),
                "they did not repeat, as on a busy GPU" if is_busy else cause,
            )

    def check(
        self, route: str, groups: Sequence[Any], find: Callable[[], Iterable[SelfTest]]
    ) -> None:
        """Runs the self-tests that have not passed yet. Raises if one fails on any rank."""

        def step() -> None:
            for self_test in find():
                if self_test not in self.passed:
                    work = partial(self_test.run, self._device, *self_test.arguments)
                    self._on_scratch("The self-check", work)
                    self.passed[self_test] = route

        _everywhere(groups, step)

    def give_memory_back(self, *, is_alone: bool) -> None:
        """cuBLAS keeps a workspace for each thread and stream, which the KV cache would lose.

        The graphs of another engine in this process would still point into theirs.
        """
        if self.has_used_scratch and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            if is_alone:
                torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self.has_used_scratch = False
