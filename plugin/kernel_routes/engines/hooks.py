"""Wraps methods of an engine. A target is matched by its signature, not by the engine's version."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kernel_routes.errors import RouteError

_WRAPPERS = "_kernel_routes_wrappers"


@dataclass(frozen=True)
class Hook:
    target: str  # "package.module:Class.method"
    wrapper: Callable[..., Any]  # Called as wrapper(original, self, *args, **kwargs).
    parameters: tuple[str, ...] = ()  # The names that must follow self.


def resolve(hook: Hook) -> tuple[type, str]:
    """The class and the method's name, or a RouteError that says what no longer fits."""
    module, _, path = hook.target.partition(":")
    class_name, method = path.split(".")
    try:
        owner = getattr(importlib.import_module(module), class_name)
        found = tuple(inspect.signature(getattr(owner, method)).parameters)[1:]
    except (ImportError, AttributeError) as error:
        raise RouteError(f"This engine has no hook target {hook.target}: {error}") from error
    if found[: len(hook.parameters)] != hook.parameters:
        raise RouteError(
            f"The hook target {hook.target} takes ({', '.join(found)}), "
            f"where ({', '.join(hook.parameters)}) was expected."
        )
    return owner, method


def install(hooks: Iterable[Hook]) -> None:
    """Installs all of the hooks or none, and none of them twice."""
    for hook, (owner, method) in [(hook, resolve(hook)) for hook in hooks]:
        original = getattr(owner, method)
        if hook.wrapper not in getattr(original, _WRAPPERS, ()):
            setattr(owner, method, _wrap(original, hook.wrapper))


def _wrap(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(hooked, _WRAPPERS, (*getattr(original, _WRAPPERS, ()), wrapper))
    return hooked
