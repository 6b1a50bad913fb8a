"""The routes' life in one worker: choose them, build the model, attach them, and serve."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from kernel_routes import envs, selection, tiles
from kernel_routes.autotune.autotuner import Autotuner
from kernel_routes.cuda import compiler
from kernel_routes.cuda.device import arch_name, gpu
from kernel_routes.engines import metrics, registration, updates
from kernel_routes.engines.chosen_routes import ChosenRoutes
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.place import Place
from kernel_routes.engines.report import RouteReport
from kernel_routes.engines.reporter import Reporter
from kernel_routes.engines.start_up_checks import StartUpChecks
from kernel_routes.errors import RouteError
from kernel_routes.selection import Route
from kernel_routes.weights import activity, loading, values
from kernel_routes.weights.store import WeightStore

_ATTRIBUTE = "_kernel_routes_session"
_NO_LAYER = "the model has no layer of its kind"
# Weak, so that a worker that is shut down takes its packed weights with it.
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class RunningRoute(Protocol):
    """What `attach(route_name, loaded_model)` of a route's hook module returns.

    For a route that must be named, it may also have `self_tests()`.
    """

    def report(self) -> RouteReport: ...


class Session:
    def __init__(
        self, worker: Any, engine: str, device: torch.device, rank: int, invariant_mode: str | None
    ) -> None:
        """Chooses the routes before any weight is loaded, so that a bad request fails fast."""
        self.log = registration.logger(engine)
        self.has_built = False
        self.attached = False
        # The engine's lifecycle sets these four. Without `describe`, nothing is packed as it loads.
        self.place = Place(leads_stage=rank == 0)
        self.describe: Callable[[nn.Module], LoadedModel] | None = None
        self.conclude_update: Callable[[], None] = updates.raise_if_failed
        self.on_change: Callable[[], None] = lambda: None  # Called when `samples` may differ.

        arch = arch_name(device)
        selected = selection.select(registration.target(engine, arch, invariant_mode))
        self.routes = ChosenRoutes(engine, selected, self.log)
        self._engine = engine
        self._device = device
        fixes_order = any(route.fixes_order for route in selected.active)
        self._is_invariant = bool(invariant_mode) or fixes_order
        self._store = WeightStore(self.log, 0)  # Empty, until `attach` takes the model's.
        autotuner = Autotuner(engine, device, self.log)
        self._checks = StartUpChecks(self.routes, autotuner, lambda: len(_sessions) == 1)
        self._reporter = Reporter(engine, arch, rank, self.routes.left_out, self.log)
        self._attention_routes: list[str] = []  # Those that have replaced the engine's backend.
        self._is_warmed_up = False
        self._weight_updates = 0  # Counted from the end of the warm-up.
        setattr(worker, _ATTRIBUTE, self)
        _sessions.add(self)

        if arch.startswith("sm_"):  # A forced tile that cannot fit fails here.
            tiles.examples(gpu(torch.cuda.current_device()), None, selected.tiled_kernels)
        for route in selected.active:
            with self.routes.leaving_out_on_error(route):
                self._require_support(route, worker, arch)

    def _require_support(self, route: Route, worker: Any, arch: str) -> None:
        if arch.startswith("sm_"):
            compiler.require_support(int(arch.removeprefix("sm_")))
        # Hooking imports the target, and `auto` must not import models that are not being served.
        if self.routes.is_named(route.name):
            self.routes.install_hooks(route)
        if check_settings := self.routes.function(route, "check_settings"):
            check_settings(worker)

    def choices(self) -> str:
        """What start-up has decided that can change a compiled graph."""
        left_out = sorted(self.routes.left_out)
        return repr((left_out, self._checks.declined_shapes(), self._attention_routes))

    def build(self, construct: Callable[[], nn.Module]) -> nn.Module:
        """Weights that a route preallocates get no plain storage, and are packed as they load."""
        self.has_built = True
        if self.describe is None:
            return construct()
        routes = [route for route in selection.ROUTES if route.packs_weights]
        may_preallocate = any(self.routes.is_chosen(route.name) for route in routes)
        with loading.building(self._device) if may_preallocate else contextlib.nullcontext():
            model = construct()
        built = self.describe(model)
        built.is_invariant = self._is_invariant
        for route in selection.ROUTES:
            if route.is_calibrated:  # The weights' memory is still free for scratch layers.
                self._checks.before_attaching(route, built, self.place)
        for route in routes:
            if self.routes.is_chosen(route.name) and self.routes.targets_are_imported(route):
                route.load(self._engine).preallocate(built)
        loading.restore_unless(model, lambda held: held.buffer)
        return model

    def choose_attention(self, loaded: LoadedModel) -> None:
        """The weights and any draft are loaded, and the engine has yet to lay out its cache."""
        loaded.is_invariant = self._is_invariant
        for route in self.routes.selected:
            choose = self.routes.function(route, "choose_attention")
            if choose and self.routes.is_chosen(route.name):
                with self.routes.leaving_out_on_error(route):
                    self.routes.install_hooks(route)
                    if choose(loaded):
                        self._attention_routes.append(route.name)

    def attach(self, loaded: LoadedModel) -> None:
        self.attached = True
        loaded.is_invariant = self._is_invariant
        self._store = loaded.store
        values.flush_all()  # So that every weight has been through the self-check.
        for route in selection.ROUTES:
            self._checks.before_attaching(route, loaded, self.place)
            if self.routes.is_chosen(route.name):
                with self.routes.leaving_out_on_error(route):
                    self._attach_route(route, loaded)
        for name in self._attention_routes:
            if reason := self.routes.left_out.get(name):
                raise RouteError(
                    f"{name} failed after the engine had laid its cache out for it. {reason} "
                    f"Add -{name} to {envs.ROUTES.name}."
                )
        activity.NOW.mispacked.clear()
        loading.restore_unless(loaded.model, lambda held: held.holder is values.Holder.ENGINE)
        for route in self.routes.selected:  # Also for one that has just been left out.
            release_unserved = self.routes.function(route, "release_unserved")
            if release_unserved and self.routes.targets_are_imported(route):
                release_unserved(loaded)
        torch.cuda.empty_cache()
        self._reporter.take_inventory(loaded)
        if self._reporter.has_routes():
            self._hook_load_weights(loaded.model)
        else:
            self.log.warning("%s is set, but no route is left to run here.", envs.ROUTES.name)

    def _attach_route(self, route: Route, loaded: LoadedModel) -> None:
        if not self.routes.targets_are_imported(route):
            raise RouteError(_NO_LAYER)
        self.routes.install_hooks(route)
        running: RunningRoute = route.load(self._engine).attach(route.name, loaded)
        self._checks.after_attaching(route, running)
        report = running.report()
        if not report.calls and not report.declined:
            if self.routes.is_implied(route.name):  # The user did not ask, so needs no warning.
                return
            if not self.routes.is_named(route.name):
                raise RouteError(_NO_LAYER)
        loaded.reports[route.name] = running.report
        self._reporter.add_route(route.name, running.report)

    def _hook_load_weights(self, model: nn.Module) -> None:
        """RL frameworks call this method directly, and each model class defines its own."""
        if load_weights := getattr(model, "load_weights", None):
            hooked = partial(self._load_weights, load_weights)
            vars(model)["load_weights"] = functools.update_wrapper(hooked, load_weights)

    def _load_weights(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = updates.run(partial(original, *args, **kwargs), is_whole=False)
        if not activity.NOW.updates:
            self.conclude_update()
        return result

    def before_step(self) -> None:
        self._store.refresh()
        if self._reporter.steps_to_watch:
            self._reporter.watch_step(self.place)

    def after_warm_up(self) -> None:
        self._reporter.start_watching()
        self.before_step()
        self._is_warmed_up = True
        self.on_change()

    def count_update(self) -> None:
        if self._is_warmed_up:
            self._weight_updates += 1
            self.on_change()

    def extra_bytes(self) -> int:
        return self._reporter.extra_bytes()

    def samples(self) -> list[metrics.Sample]:
        return self._reporter.samples(self.place, self._weight_updates)

    def snapshot(self) -> dict[str, Any]:
        return self._reporter.snapshot(self._checks.passed_by_route())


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
    """For hooks that act while a model is built, before any route is attached to it."""
    return any(not session.attached and session.routes.is_chosen(route) for session in _sessions)


def is_candidate(route: str) -> bool:
    """As `is_chosen`, for a route that calibration may yet drop."""
    return any(not session.attached and session.routes.is_candidate(route) for session in _sessions)


def fresh_step(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a method that runs the model, so that changed weights are repacked first."""
    if session := session_of(worker):
        session.before_step()
    with activity.serving():
        return original(worker, *args, **kwargs)


def build_model(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """Wraps the function that constructs a model. Only a session's first model is routed."""
    for session in all_sessions():
        if session.describe and not session.attached and not session.has_built:
            return session.build(partial(original, *args, **kwargs))
    return original(*args, **kwargs)
