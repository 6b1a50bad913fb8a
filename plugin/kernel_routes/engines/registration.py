"""What both entry points do. They run in every process, more than once, and before forks."""

import importlib
import logging
from types import ModuleType

from kernel_routes import routes
from kernel_routes.engines import hooks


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
    for hook in hook_module(engine, "lifecycle").HOOKS:
        hooks.install_on_import(hook, required=not hook.optional)
    # A route's hooks do nothing until it adopts a model. The worker insists on them first.
    for route in selection.active:
        for hook in hook_module(engine, route.module).HOOKS:
            hooks.install_on_import(hook, required=False)
    return True
