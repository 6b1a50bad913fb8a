"""The routes that one worker has chosen for its device, and those that it has since left out."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from kernel_routes.engines import hooks
from kernel_routes.errors import RouteError
from kernel_routes.selection import Route, Selection


class ChosenRoutes:
    def __init__(self, engine: str, selection: Selection, log: logging.Logger) -> None:
        self._engine = engine
        self._selection = selection
        self._log = log
        self.selected = selection.active  # With any that start-up leaves out later.
        self.left_out = dict(selection.left_out)  # Route name -> reason.

    def is_chosen(self, name: str) -> bool:
        is_selected = any(route.name == name for route in self.selected)
        return is_selected and name not in self.left_out

    def is_named(self, name: str) -> bool:
        """Whether the user asked for the route, which must then run or stop the server."""
        return name in self._selection.named

    def is_candidate(self, name: str) -> bool:
        """Whether the route stays only if calibration times it ahead."""
        return name in self._selection.candidates

    def is_implied(self, name: str) -> bool:
        """Whether another route turned this one on."""
        source = self._selection.named.get(name) or self._selection.preferred.get(name)
        return any(source == route.name for route in self.selected)

    def function(self, route: Route, name: str) -> Any:
        """An optional function of the route's hook module for this engine, or None."""
        return getattr(route.load(self._engine), name, None)

    def targets_are_imported(self, route: Route) -> bool:
        """If the engine has not imported what the route hooks, the model has no layer for it."""
        needed = [hook.module for hook in self._hooks_of(route) if not hook.is_imported_late]
        return all(module in sys.modules for module in needed)

    def install_hooks(self, route: Route) -> None:
        """Raises RouteError if a target is missing from this release of the engine."""
        for hook in self._hooks_of(route):
            hooks.install(hook)

    @contextlib.contextmanager
    def leaving_out_on_error(self, route: Route, *, warn: bool = False) -> Iterator[None]:
        """A RouteError drops the route from `auto`. If the route was named, it stops the server."""
        try:
            yield
        except RouteError as error:
            if source := self._selection.named.get(route.name):
                raise RouteError(f"{route.name}, set by {source}, cannot run. {error}") from error
            self.left_out[route.name] = str(error)
            if warn:
                self._log.warning("%s is left out. %s", route.name, error)

    def _hooks_of(self, route: Route) -> tuple[hooks.Hook, ...]:
        return tuple(route.load(self._engine).HOOKS)
