"""What both entry points do. They run in every process, more than once, and before forks."""

import importlib
import logging
from types import ModuleType

from kernel_routes import envs, routes
from kernel_routes.engines import hooks
from kernel_routes.errors import RouteError

# Routes of `auto` whose hooks do not fit this engine, and why.
unhookable: dict[str, str] = {}


def logger(engine: str) -> logging.Logger:
    """A child of the engine's logger, so that it is shown wherever the engine's own log is."""
    return logging.getLogger(f"{engine}.kernel_routes")


def hook_module(engine: str, name: str) -> ModuleType:
    return importlib.import_module(f"kernel_routes.engines.{engine}.{name}")


def register(target: routes.Target) -> bool:
    """Hooks every route that may yet be chosen, and says whether there is one.

    The device is not known until a worker starts, so the choice is narrowed there.
    """
    engine = str(target.engine)
    selection = routes.select(target)
    if not selection.active:
        for warning in selection.warnings:
            logger(engine).warning("%s", warning)
        for name, reason in selection.left_out.items():
            logger(engine).warning("auto left out %s: %s", name, reason)
        return False
    hooks.install(hook_module(engine, "lifecycle").HOOKS)
    for route in selection.active:
        try:
            hooks.install(hook_module(engine, route.module).HOOKS)
        except (RouteError, ImportError) as error:
            if route.name in selection.named:
                message = f"{route.name}, set by {envs.ROUTES.name}, cannot be installed. {error}"
                raise RouteError(message) from error
            unhookable[route.name] = str(error)
    return True
