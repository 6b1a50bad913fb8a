"""The routes' life in one worker: choose, adopt the model, stay fresh, report."""

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from kernel_routes import __version__, envs, selection, tiles
from kernel_routes.cuda import compiler
from kernel_routes.cuda.device import arch_name, gpu
from kernel_routes.engines import coverage, hooks, inventory, metrics, registration, report, updates
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.place import Place
from kernel_routes.engines.report import RouteReport
from kernel_routes.engines.vetting import Vetting, require_round_trips
from kernel_routes.errors import RouteError
from kernel_routes.weights import activity, loading, values
from kernel_routes.weights.store import WeightStore

_ATTRIBUTE = "_kernel_routes_session"
_STEPS_TO_WATCH = 16
# Weak, so that a worker that is shut down takes its packed weights with it.
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class RunningRoute(Protocol):
    """What `adopt(route_name, loaded_model)` of a route's hook module returns.

    That of a route which must be named may also have `self_tests()`, for the self-check.
    """

    def report(self) -> RouteReport: ...


def _raise_failure() -> None:
    if failure := activity.NOW.take_failure():
        raise RouteError(f"{failure} {updates.REFUSAL}")
    if rejection := updates.take_rejection():
        raise RouteError(rejection)


class Session:
    def __init__(
        self, worker: Any, engine: str, device: torch.device, rank: int, invariant_mode: str | None
    ) -> None:
        """Chooses the routes before any weight is loaded, so that a bad request fails fast."""
        self.log = registration.logger(engine)
        self.attached = self.has_built = False
        # An engine that can pack while loading says how it sees a new model, and how updates end.
        self.describe: Callable[[nn.Module], LoadedModel] | None = None
        self.conclude_update: Callable[[], None] = _raise_failure
        self.place = Place(leads_stage=rank == 0)
        self.on_change: Callable[[], None] = lambda: None  # Called when `samples` may differ.
        self._inventory: list[coverage.LayerBytes] = []
        self._has_draft_model = False
        self._updates: int | None = None  # Counted from the end of the warm-up.
        self._device = device
        self._engine, self._arch, self._rank = engine, arch_name(device), rank
        self._selection = selection.select(registration.target(engine, self._arch, invariant_mode))
        self._is_invariant = bool(invariant_mode) or any(
            r.fixes_order for r in self._selection.active
        )
        self._left_out = dict(self._selection.left_out)
        self._running: dict[str, RunningRoute] = {}
        self._store = WeightStore(self.log, 0)
        self._vetting = Vetting(engine, device, self.log)
        self._timed: set[str] = set()
        self._logged_layers_run: int | None = None
        self._steps_to_watch = 0
        setattr(worker, _ATTRIBUTE, self)
        _sessions.add(self)
        if self._arch.startswith("sm_"):  # A forced tile that cannot fit fails here.
            tiles.examples(gpu(torch.cuda.current_device()), None, self._selection.tiled_kernels)
        for route in self._selection.active:
            with self._trying(route):
                if self._arch.startswith("sm_"):
                    compiler.require_support(int(self._arch.removeprefix("sm_")))
                # `auto` must not import the code of models that are not being served.
                for hook in self._hooks_of(route) if route.name in self._selection.named else ():
                    hooks.install(hook)
                if check_settings := getattr(route.load(engine), "check_settings", None):
                    check_settings(worker)

    def has_chosen(self, route: str) -> bool:
        active = [found.name for found in self._selection.active]
        return route in active and route not in self._left_out

    def is_candidate(self, route: str) -> bool:
        return route in self._selection.candidates

    def choices(self) -> str:
        """What start-up has decided that can change a compiled graph."""
        verdicts = {
            (route, shape): (bool(verdict.why_not), bool(verdict.why_not_freed))
            for route, shapes in self._vetting.verdicts.items()
            for shape, verdict in shapes.items()
        }
        return repr((sorted(self._left_out), sorted(verdicts.items())))

    def _hooks_of(self, route: selection.Route) -> tuple[hooks.Hook, ...]:
        return tuple(route.load(self._engine).HOOKS)

    @contextlib.contextmanager
    def _trying(self, route: selection.Route, *, is_news: bool = False) -> Iterator[None]:
        """A failure stops the server if the route was named, and else drops it from `auto`."""
        try:
            yield
        except RouteError as error:
            if source := self._selection.named.get(route.name):
                raise RouteError(f"{route.name}, set by {source}, cannot run. {error}") from error
            self._left_out[route.name] = str(error)
            if is_news:
                self.log.warning("%s is left out. %s", route.name, error)

    def _has_its_layers(self, route: selection.Route) -> bool:
        needed = [hook.module for hook in self._hooks_of(route) if not hook.is_imported_late]
        return all(module in sys.modules for module in needed)

    def _ask(self, route: selection.Route, what: str, loaded: LoadedModel) -> Iterable[Any]:
        """For the route's `benchmarks` or `self_tests`."""
        if not (self.has_chosen(route.name) and self._has_its_layers(route)):
            return ()
        for hook in self._hooks_of(route):  # A release that has moved its layers is named here.
            hooks.install(hook)
        if route.is_calibrated and what == "self_tests":
            require_round_trips()
        find = getattr(route.load(self._engine), what, None)
        return find(route.name, loaded) if find else ()

    def _vet(self, route: selection.Route, loaded: LoadedModel) -> None:
        """Ranks with other GPUs or layers wait here too, so all come for every route."""
        vetting, is_candidate = self._vetting, self.is_candidate(route.name)
        if route.is_calibrated and vetting.calibrates and route.name not in self._timed:
            self._timed.add(route.name)
            with self._trying(route):
                find = partial(self._ask, route, "benchmarks", loaded) if is_candidate else tuple
                vetting.calibrate(route.name, self.place, find)
        if is_candidate:
            loaded.verdicts[route.name] = vetting.verdicts.get(route.name, {})
        if vetting.checks:
            with self._trying(route, is_news=True):
                find = partial(self._ask, route, "self_tests", loaded)
                vetting.check(route.name, self.place.groups, find)
        vetting.give_memory_back(is_alone=len(_sessions) == 1)

    def build(self, construct: Callable[[], nn.Module]) -> nn.Module:
        """Weights that a route claims get no storage, and are packed as they are loaded."""
        self.has_built = True
        if self.describe is None:
            return construct()
        routes = [route for route in selection.ROUTES if route.is_calibrated]
        may_preallocate = any(self.has_chosen(route.name) for route in routes)
        with loading.building(self._device) if may_preallocate else contextlib.nullcontext():
            model = construct()
        built = self.describe(model)
        built.is_invariant = self._is_invariant
        for route in routes:  # While the memory of the weights is still free.
            self._vet(route, built)
        for route in routes:
            if self.has_chosen(route.name) and self._has_its_layers(route):
                route.load(self._engine).preallocate(built)
        loading.restore_unless(model, lambda held: held.buffer)
        return model

    def attach(self, loaded: LoadedModel) -> None:
        self.attached = True
        loaded.is_invariant, self._store = self._is_invariant, loaded.store
        values.flush_all()  # So that every weight has been through the self-check.
        for route in selection.ROUTES:
            self._vet(route, loaded)
            if self.has_chosen(route.name):
                with self._trying(route):
                    self._start(route, loaded)
        activity.NOW.mispacked.clear()
        loading.restore_unless(loaded.model, lambda held: held.holder is values.Holder.ENGINE)
        for route in self._selection.active:  # Also for one that has just been left out.
            release = getattr(route.load(self._engine), "release_unserved", None)
            if release and self._has_its_layers(route):
                release(loaded)
        torch.cuda.empty_cache()
        self._inventory = inventory.take(loaded)
        self._has_draft_model = loaded.has_draft_model
        if not self._running:
            self.log.warning("%s is set, but no route is left to run here.", envs.ROUTES.name)
        elif load_weights := getattr(loaded.model, "load_weights", None):
            # RL frameworks call this directly, and each model has a method of its own.
            watched = partial(self._load_weights, load_weights)
            vars(loaded.model)["load_weights"] = functools.update_wrapper(watched, load_weights)

    def _load_weights(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = updates.run(partial(original, *args, **kwargs), is_whole=False)
        if not activity.NOW.updates:
            self.conclude_update()
        return result

    def _came_with_another(self, route: selection.Route) -> bool:
        """Then it is no news that the model has no layer for it."""
        source = self._selection.named.get(route.name) or self._selection.preferred.get(route.name)
        return any(source == other.name for other in self._selection.active)

    def _start(self, route: selection.Route, loaded: LoadedModel) -> None:
        if not self._has_its_layers(route):
            raise RouteError("the model has no layer of its kind")
        for hook in self._hooks_of(route):
            hooks.install(hook)
        running = route.load(self._engine).attach(route.name, loaded)
        if route.is_calibrated and route.name in self._selection.named:
            require_round_trips()  # Of the weights that were packed only now.
        if self._vetting.checks and hasattr(running, "self_tests"):
            self._vetting.check(route.name, (), running.self_tests)  # Any rank's failure stops all.
            self._vetting.give_memory_back(is_alone=len(_sessions) == 1)
        found = running.report()
        if not (found.calls or found.declined) and self._came_with_another(route):
            return
        if not (found.calls or found.declined or route.name in self._selection.named):
            raise RouteError("the model has no layer of its kind")
        self._running[route.name], loaded.reports[route.name] = running, running.report
        if not found.calls:
            ((reason, _),) = Counter(found.declined.values() or ["it has none"]).most_common(1)
            self.log.warning("%s found no layer to serve in this model: %s.", route.name, reason)

    def extra_bytes(self) -> int:
        return sum(found.extra_bytes for found in self._reports().values())

    def before_step(self) -> None:
        self._store.refresh()
        if self._steps_to_watch:
            self._steps_to_watch -= 1
            self._log_report()
            if self._steps_to_watch == 1:
                self._warn_of_idle_routes()

    def after_warm_up(self) -> None:
        # Without CUDA graphs, a warm-up may hold no small batch: the first requests tell more.
        self._steps_to_watch = _STEPS_TO_WATCH
        self.before_step()
        self._updates = self._updates or 0
        self.on_change()

    def count_update(self) -> None:
        if self._updates is not None:
            self._updates += 1
            self.on_change()

    def samples(self) -> list[metrics.Sample]:
        reports, place = self._reports(), {"replica": self.place.replica, "rank": self._rank}
        labels = {name: str(number) for name, number in place.items()}
        share = self._coverage(reports).served_share
        return metrics.samples(labels, reports, share, self._updates or 0)

    def snapshot(self) -> dict[str, Any]:
        return {
            "engine": self._engine,
            "arch": self._arch,
            "rank": self._rank,
            "routes": {name: dataclasses.asdict(found) for name, found in self._reports().items()},
            "has_draft_model": self._has_draft_model,
            "left_out": dict(self._left_out),
            "self_checks": dict(Counter(self._vetting.passed.values())),
            "model": dataclasses.asdict(self._coverage(self._reports())),
        }

    def _coverage(self, reports: dict[str, RouteReport]) -> coverage.Coverage:
        whole = [found for found in reports.values() if not found.only_shards]
        served = {layer for found in whole for layer in found.calls}
        held = coverage.measure(self._inventory, served, sum(each.extra_bytes for each in whole))
        cut = sum(found.extra_bytes for found in reports.values() if found.only_shards)
        return dataclasses.replace(held, weight_bytes=held.weight_bytes - cut)

    def _reports(self) -> dict[str, RouteReport]:
        return {name: running.report() for name, running in self._running.items()}

    def _warn_of_idle_routes(self) -> None:
        for name, found in self._reports().items():
            if found.calls and not found.layers_run:
                self.log.warning(
                    "No call has reached %s so far. Either every batch was too large for it, or "
                    "the engine runs these layers by a path of its own.",
                    name,
                )
            elif selection.find(name).fixes_order and found.layers_run < len(found.calls):
                self.log.warning(
                    "No call has reached %s in %s. If the engine multiplies those weights itself, "
                    "they are outside its contract.",
                    name,
                    ", ".join([layer for layer, calls in found.calls.items() if not calls][:5]),
                )

    def _log_report(self) -> None:
        reports = self._reports()
        layers_run = sum(found.layers_run for found in reports.values())
        if self.place.leads_stage and layers_run != self._logged_layers_run:
            title = f"kernel-routes {__version__} in {self._engine} on {self._arch}"
            title += f", rank {self._rank}"
            if self.place.stages > 1:
                title += f", pipeline stage {self.place.stage + 1} of {self.place.stages}"
            covered = self._coverage(reports)
            shown = report.render(title, reports, self._left_out, covered, self._has_draft_model)
            self.log.info("%s", shown)
        self._logged_layers_run = layers_run
        if layers_run == sum(len(found.calls) for found in reports.values()):
            self._steps_to_watch = 0


def session_of(worker: Any) -> Session | None:
    session: Session | None = getattr(worker, _ATTRIBUTE, None)
    return session


def all_sessions() -> list[Session]:
    return list(_sessions)


def _count_update() -> None:
    for session in all_sessions():
        session.count_update()


updates.ON_SUCCESS.append(_count_update)


def is_chosen(route: str) -> bool:
    """For hooks that act while a model is built, before any route has adopted it."""
    return any(not session.attached and session.has_chosen(route) for session in _sessions)


def is_candidate(route: str) -> bool:
    """As `is_chosen`, for a route that calibration may yet drop."""
    return any(not session.attached and session.is_candidate(route) for session in _sessions)


def fresh_step(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for methods that run the model."""
    if session := session_of(worker):
        session.before_step()
    with activity.serving():
        return original(worker, *args, **kwargs)


def build_model(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """A wrapper for the function that constructs a model. A session's first is the one to route."""
    for session in all_sessions():
        if session.describe and not session.attached and not session.has_built:
            return session.build(partial(original, *args, **kwargs))
    return original(*args, **kwargs)
