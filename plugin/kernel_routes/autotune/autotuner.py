"""Runs calibration and the self-check in one worker, with one outcome for all ranks."""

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
from kernel_routes.errors import RouteError
from kernel_routes.weights import round_trip
from kernel_routes.weights.activity import NOW
from kernel_routes.weights.temporaries import outside_pools

T = TypeVar("T")


def _on_all_ranks(groups: Sequence[Any], step: Callable[[], T]) -> list[T]:
    """Returns every rank's result. If any rank fails, all of them raise RouteError.

    The groups are gathered over in turn, such as the TP group and then the pipeline group.
    """
    if not groups:
        return [step()]
    try:
        results = on_every_rank(groups[-1], partial(_on_all_ranks, groups[:-1], step))
    except UnavailableError as error:
        raise RouteError(str(error)) from None
    return [result for of_group in results for result in of_group]


def _decide(records: Iterable[Record]) -> dict[str, Verdict]:
    """A verdict for each shape. A shape has several records where ranks have unlike GPUs."""
    times_by_shape: dict[str, list[decision.Times]] = {}
    for record in records:
        times_by_shape.setdefault(record.label, []).append(record.round.times)
    return {label: decision.decide(times) for label, times in times_by_shape.items()}


def _tuned_tiles(record: Record) -> dict[int, str]:
    """The fastest tile for each token count at which it is not the default one."""
    best = {tokens: decision.best(timings) for tokens, timings in record.round.times.items()}
    return {tokens: tile for tokens, tile in best.items() if tile != decision.DEFAULT}


def require_round_trips() -> None:
    """Raises if a packed weight did not unpack to the values that were loaded."""
    if NOW.mispacked:
        name = next(iter(NOW.mispacked))
        raise self_check.failure(name, round_trip.FAILURE)


class Autotuner:
    """Its methods are collectives: every rank must call them alike, whatever its own layers.

    They take a function that finds the work, so that an error in finding it reaches all ranks too.
    """

    def __init__(self, engine: str, device: torch.device, log: logging.Logger) -> None:
        self._engine = engine
        self._log = log
        self._device = torch.empty(0, device=device).device  # Another thread needs its index.
        self._has_used_scratch = False
        self.runs_self_tests = envs.is_on(envs.SELF_CHECK, on_gpu=device.type == "cuda")
        self.calibrates = envs.is_on(envs.CALIBRATE, on_gpu=device.type == "cuda")
        self.verdicts: dict[str, dict[str, Verdict]] = {}  # By route and shape.
        self.passed: dict[SelfTest, str] = {}  # With the route that asked for each.

    def calibrate(
        self,
        route: str,
        groups: Sequence[Any],
        find: Callable[[], Iterable[Benchmark]],
        *,
        logs_table: bool,
        must_win_all: bool = False,
    ) -> None:
        """Raises RouteError if the route lost on every shape, or with `must_win_all` on any."""
        benchmarks: dict[str, Benchmark] = {}  # By label.
        own: dict[str, Record] = {}  # By cache key.

        def time_own_shapes() -> dict[str, Record]:
            for found in find():
                benchmarks[found.label] = found
            if benchmarks:
                work = partial(self._run_benchmarks, list(benchmarks.values()))
                own.update(self._on_scratch("Calibration", work))
            return own

        agreed = benchmark.agreed(_on_all_ranks(groups, time_own_shapes))
        verdicts = _decide(agreed.values())
        self.verdicts[route] = verdicts
        records = {key: agreed[key] for key in own}
        for record in records.values():
            if use_tiles := benchmarks[record.label].use_tiles:
                use_tiles(self._device, _tuned_tiles(record))
        uncached = []
        for key, record in records.items():
            if not benchmark.save(key, record):
                uncached.append(record)
        if records and logs_table:
            self._log_table(route, list(records.values()), uncached)
        losses = [f"on {label}, {each.why_not}" for label, each in verdicts.items() if each.why_not]
        if losses and must_win_all:
            raise RouteError(losses[0])
        if losses and len(losses) == len(verdicts):
            raise RouteError(f"it won on no shape of this model; {losses[0]}")

    def run_self_tests(
        self, route: str, groups: Sequence[Any], find: Callable[[], Iterable[SelfTest]]
    ) -> None:
        """Runs the self-tests that have not passed yet. Raises if one fails on any rank."""

        def run_own_tests() -> None:
            for test in find():
                if test not in self.passed:
                    work = partial(test.run, self._device, *test.arguments)
                    self._on_scratch("The self-check", work)
                    self.passed[test] = route

        _on_all_ranks(groups, run_own_tests)

    def free_scratch(self, *, is_only_engine: bool) -> None:
        """Also frees cuBLAS's workspaces, one for each thread and stream, for the KV cache.

        They stay if the process has another engine, whose CUDA graphs may point into them.
        """
        if self._has_used_scratch and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            if is_only_engine:
                torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self._has_used_scratch = False

    def _on_scratch(self, what: str, work: Callable[[], T]) -> T:
        """Runs `work` outside the engine's memory pools. Any error becomes a RouteError."""
        self._has_used_scratch = True
        try:
            return outside_pools(self._device, work)
        except RouteError:
            raise
        except Exception as error:  # A kernel that is wrong, or a full GPU, may fail in any way.
            self._log.exception("%s ended in an error.", what)
            raise RouteError(f"{what} ended in {type(error).__name__}: {error}") from error

    def _run_benchmarks(self, benchmarks: Sequence[Benchmark]) -> dict[str, Record]:
        setting = benchmark.describe(self._device, self._engine)
        return benchmark.run_all(benchmarks, self._device, setting)

    def _log_table(self, route: str, records: Sequence[Record], uncached: Sequence[Record]) -> None:
        setting = benchmark.describe(self._device, self._engine)
        title = f"kernel-routes {__version__} calibrated {route} on {setting}"
        self._log.info("%s", report.render(title, records, self.verdicts[route]))
        if not uncached:
            return
        if any(record.source is Source.UNSTEADY for record in uncached):
            cause = "they did not repeat, as on a busy GPU"
        else:
            cause = f"{envs.CACHE_DIR.name} is off, or its folder cannot be written"
        self._log.warning(
            "The timings of %d shapes were not cached, so the next start may choose otherwise: %s.",
            len(uncached),
            cause,
        )
