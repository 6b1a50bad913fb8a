"""What both entry points do. They run in every process, more than once, and before forks."""

import importlib
import logging
import sys

from kernel_routes import envs
from kernel_routes.engines import hooks
from kernel_routes.errors import ConfigError
from kernel_routes.selection import Target, select


class _UnshownRecords(logging.Handler):
    """Prints the records that are below the level of all the engine's handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        ancestor = logging.getLogger(record.name)
        while ancestor.propagate and ancestor.parent:
            ancestor = ancestor.parent
            if any(record.levelno >= handler.level for handler in ancestor.handlers):
                return
        print(f"{record.levelname} [{record.name}] {self.format(record)}", file=sys.stderr)


def logger(engine: str) -> logging.Logger:
    """A child of the engine's logger, so that it is shown wherever the engine's own log is.

    It has a level of its own: TRL and `sglang.Engine` have the engine log errors only, and whoever
    set a route must still learn what runs. An engine that configures logging again resets both.
    """
    log = logging.getLogger(f"{engine}.kernel_routes")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.handlers:
        log.addHandler(_UnshownRecords())
    return log


def hooks_of(engine: str, part: str) -> tuple[hooks.Hook, ...]:
    """The hooks that belong to no route. `part` is "lifecycle" or "recording"."""
    module = f"tools.recording.{engine}" if part == "recording" else f"engines.{engine}.{part}"
    return tuple(importlib.import_module(f"kernel_routes.{module}").HOOKS)


def target(engine: str, arch: str | None = None, invariant_mode: str | None = None) -> Target:
    # A fork of vLLM may define a switch itself. Its table then holds a getter that is not ours.
    table = getattr(sys.modules.get(f"{engine}.envs"), "environment_variables", {})
    own = tuple(
        switch.name
        for switch in envs.ROUTE_SWITCHES
        if switch.name in table and table[switch.name] != switch.text
    )
    return Target(engine, arch, invariant_mode, own)


def _hook_recording(engine: str) -> None:
    folder = envs.RECORD.get()
    if folder is None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{envs.RECORD.name} cannot be used: {error}") from error
    for hook in hooks_of(engine, "recording"):
        hooks.install_on_import(hook, required=True)


def register(engine: str, invariant_mode: str | None = None) -> bool:
    """Hooks every route that may yet be chosen, and says whether there is one."""
    has_routes = _hook_routes(engine, invariant_mode)
    _hook_recording(engine)  # Last, so that it wraps the routes and sees what the engine gets.
    return has_routes


def _hook_routes(engine: str, invariant_mode: str | None) -> bool:
    """The device is not known until a worker starts, so the choice is narrowed there."""
    selection = select(target(engine, invariant_mode=invariant_mode))
    for warning in selection.warnings:
        logger(engine).warning("%s", warning)
    if not selection.active:
        for name, reason in selection.left_out.items():
            logger(engine).warning("auto left out %s: %s", name, reason)
        return False
    for hook in hooks_of(engine, "lifecycle"):
        hooks.install_on_import(hook, required=not hook.optional)
    # A route's hooks do nothing until it is attached. The worker checks before then that they fit.
    for route in selection.active:
        if configure := getattr(route.load(engine), "configure", None):
            configure()
        for hook in route.load(engine).HOOKS:
            hooks.install_on_import(hook, required=False)
    return True
