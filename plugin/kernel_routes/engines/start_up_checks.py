"""Asks each route for its benchmarks and self-tests, and leaves out a route that fails them."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from kernel_routes.autotune.autotuner import Autotuner, require_round_trips
from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.chosen_routes import ChosenRoutes
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.place import Place
from kernel_routes.selection import Route


class StartUpChecks:
    def __init__(
        self, routes: ChosenRoutes, autotuner: Autotuner, is_only_engine: Callable[[], bool]
    ) -> None:
        self._routes = routes
        self._autotuner = autotuner
        self._is_only_engine = is_only_engine  # In this process.
        self._calibrated: set[str] = set()

    def before_attaching(self, route: Route, loaded: LoadedModel, place: Place) -> None:
        """Every rank must call this for every route, chosen or not: the ranks wait for each other.

        A second call for a route runs only the self-tests that are new.
        """
        autotuner = self._autotuner
        if route.is_calibrated and autotuner.calibrates and route.name not in self._calibrated:
            self._calibrated.add(route.name)
            benchmarks = partial(self._benchmarks, route, loaded)
            with self._routes.leaving_out_on_error(route):
                autotuner.calibrate(
                    route.name,
                    place.groups,
                    benchmarks,
                    logs_table=place.leads_stage,
                    must_win_all=route.is_all_or_none,
                )
        if self._routes.is_candidate(route.name):
            loaded.verdicts[route.name] = autotuner.verdicts.get(route.name, {})
        if autotuner.runs_self_tests:
            self_tests = partial(self._self_tests, route, loaded)
            with self._routes.leaving_out_on_error(route, warn=True):
                autotuner.run_self_tests(route.name, place.groups, self_tests)
        autotuner.free_scratch(is_only_engine=self._is_only_engine())

    def after_attaching(self, route: Route, running: Any) -> None:
        """Only a named route can fail here, which stops the server, so the ranks need not agree."""
        if route.packs_weights and self._routes.is_named(route.name):
            require_round_trips()  # Attaching may have packed more weights.
        if self._autotuner.runs_self_tests and hasattr(running, "self_tests"):
            self._autotuner.run_self_tests(route.name, (), running.self_tests)
            self._autotuner.free_scratch(is_only_engine=self._is_only_engine())

    def declined_shapes(self) -> list[tuple[tuple[str, str], tuple[bool, bool]]]:
        """For each route and shape: whether calibration declined it, and declined to free it."""
        return sorted(
            ((route, shape), (bool(verdict.why_not), bool(verdict.why_not_freed)))
            for route, shapes in self._autotuner.verdicts.items()
            for shape, verdict in shapes.items()
        )

    def passed_by_route(self) -> dict[str, int]:
        """How many self-tests each route has passed."""
        return dict(Counter(self._autotuner.passed.values()))

    def _applies(self, route: Route) -> bool:
        return self._routes.is_chosen(route.name) and self._routes.targets_are_imported(route)

    def _benchmarks(self, route: Route, loaded: LoadedModel) -> Iterable[Benchmark]:
        if not (self._routes.is_candidate(route.name) and self._applies(route)):
            return ()
        self._routes.install_hooks(route)  # First, since it names what a release has moved.
        find = self._routes.function(route, "benchmarks")
        return find(route.name, loaded) if find else ()

    def _self_tests(self, route: Route, loaded: LoadedModel) -> Iterable[SelfTest]:
        if not self._applies(route):
            return ()
        self._routes.install_hooks(route)
        if route.packs_weights:
            require_round_trips()
        find = self._routes.function(route, "self_tests")
        return find(route.name, loaded) if find else ()
