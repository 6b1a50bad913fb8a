"""Wraps an engine's methods. A target is matched by its signature, not by the engine's version."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernel_routes import packages
from kernel_routes.engines import after_import
from kernel_routes.errors import RouteError

_WRAPPERS = "_kernel_routes_wrappers"


class _MissingTargetError(RouteError):
    pass


@dataclass(frozen=True)
class Hook:
    target: str  # "package.module:Class.method" or "package.module:function"
    wrapper: Callable[..., Any]  # Called as wrapper(original, self, *args, **kwargs).
    parameters: tuple[str, ...] = ()  # The names that must follow self.
    optional: bool = False  # The target belongs to a feature that some releases lack.
    is_imported_late: bool = False  # The engine may import it only after it has built the model.
    older: "Hook | None" = None  # A target in the same module, for releases that lack this one.

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


def if_present(*hooks: Hook) -> tuple[Hook, ...]:
    return tuple(replace(hook, optional=True) for hook in hooks)


def of_override(target: str, method: Callable[..., Any]) -> Hook:
    """Describes a method that a subclass overrides, so that it is resolved and audited too."""
    signature = inspect.signature(method)
    original = inspect.Parameter("original", inspect.Parameter.POSITIONAL_ONLY)
    parameters = list(signature.parameters.values())

    def wrapper(_: object, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    vars(wrapper)["__signature__"] = signature.replace(parameters=[original, *parameters])
    named = [p.name for p in parameters[1:] if p.kind is p.POSITIONAL_OR_KEYWORD]
    return Hook(target, wrapper, tuple(named))


def resolve(hook: Hook) -> tuple[Any, str]:
    """The class or module and the target's name, or a RouteError that says what no longer fits."""
    *classes, method = hook.target.partition(":")[2].split(".")
    try:
        owner = functools.reduce(getattr, classes, importlib.import_module(hook.module))
        signature = inspect.signature(getattr(owner, method))
    except (ImportError, AttributeError) as error:
        message = f"This engine has no hook target {hook.target}: {error}"
        raise _MissingTargetError(message) from error
    found = tuple(signature.parameters)[len(classes) :]  # Without self.
    if found[: len(hook.parameters)] != hook.parameters:
        raise RouteError(
            f"The hook target {hook.target} takes ({', '.join(found)}), "
            f"where ({', '.join(hook.parameters)}) was expected."
        )
    return owner, method


def _is_there(hook: Hook) -> bool:
    try:
        resolve(hook)
    except RouteError as error:
        return not isinstance(error, _MissingTargetError)
    return True


def for_this_release(hook: Hook) -> Hook:
    """The hook itself, unless the engine has only its older target."""
    if hook.older and not _is_there(hook) and _is_there(hook.older):
        return hook.older
    return hook


def install(hook: Hook) -> None:
    """Imports the target and wraps it, unless this hook already has."""
    hook = for_this_release(hook)
    if hook.optional and not _is_there(hook):  # If it is there, its signature must match.
        return
    owner, method = resolve(hook)
    original = getattr(owner, method)
    if hook.wrapper not in getattr(original, _WRAPPERS, ()):
        hooked = _wrap(original, hook.wrapper)
        is_static = isinstance(inspect.getattr_static(owner, method), staticmethod)
        setattr(owner, method, staticmethod(hooked) if is_static else hooked)


@contextlib.contextmanager
def installed(*hooks: Hook) -> Iterator[None]:
    """Wraps the targets for a while."""
    with contextlib.ExitStack() as undo:
        for hook in hooks:
            owner, method = resolve(hook)
            undo.callback(setattr, owner, method, inspect.getattr_static(owner, method))
            install(hook)
        yield


def install_on_import(hook: Hook, *, required: bool) -> None:
    """Wraps the target as soon as the engine imports it. A mismatch raises only if `required`."""

    def attempt() -> None:
        try:
            install(hook)
        except RouteError:
            if required:
                raise

    if required and not hook.optional and not packages.source_of(hook.module):
        raise RouteError(f"This engine has no hook target {hook.target}: the module is missing.")
    after_import.call(hook.module, attempt)


def _wrap(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(hooked, _WRAPPERS, (*getattr(original, _WRAPPERS, ()), wrapper))
    return hooked
