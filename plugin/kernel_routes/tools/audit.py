"""Checks the hooks and the definitions against an installed engine's signatures."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from inspect import Parameter

from kernel_routes import selection
from kernel_routes.engines import hooks, registration
from kernel_routes.errors import RouteError
from kernel_routes.tools import signatures
from kernel_routes.validate.suite import FAMILIES
from kernel_routes.validate.suite.sites import Site

NATIVE = "native match"
RESHAPE = "needs a reshape"
ADAPTER = "needs an adapter"
MISSING = "missing"
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Fit:
    kind: str  # "hook" or "definition"
    name: str
    target: str | None
    verdict: str
    detail: str
    is_broken: bool = False  # Only a hook can be: nothing in a server relies on a definition.


def _unaccepted(hook: hooks.Hook, owner: object, method: str) -> list[str]:
    """The target's parameters that the wrapper does not accept."""
    theirs = inspect.signature(getattr(owner, method)).parameters.values()
    ours = list(inspect.signature(hook.wrapper).parameters.values())[1:]
    kinds = [p.kind for p in ours]
    names = [p.name for p in ours]
    places = kinds.count(Parameter.POSITIONAL_OR_KEYWORD)
    unaccepted = []
    for index, parameter in enumerate(theirs):
        if parameter.kind in _VARIADIC:
            continue
        if parameter.kind is Parameter.KEYWORD_ONLY:
            is_accepted = parameter.name in names or Parameter.VAR_KEYWORD in kinds
        else:
            is_accepted = index < places or Parameter.VAR_POSITIONAL in kinds
        if not is_accepted:
            unaccepted.append(parameter.name)
    return unaccepted


def judge_hook(hook: hooks.Hook) -> tuple[str, str]:
    """By the same import and match as in a server."""
    try:
        owner, method = hooks.resolve(hook)
    except RouteError as error:
        return (MISSING, str(error.__cause__)) if error.__cause__ else (ADAPTER, str(error))
    except Exception as error:  # An engine's module may fail in any way as it is imported.
        return MISSING, f"importing its module raised {error!r}"
    if extra := _unaccepted(hook, owner, method):
        return ADAPTER, f"it also takes {', '.join(extra)}, which the hook does not pass on"
    return NATIVE, ""


def _judge_for_this_release(hook: hooks.Hook) -> tuple[hooks.Hook, str, str]:
    with contextlib.suppress(Exception):  # judge_hook meets it again, and reports it.
        hook = hooks.for_this_release(hook)
    return hook, *judge_hook(hook)


def judge_site(inputs: Sequence[str], site: Site) -> tuple[str, str]:
    try:
        found = signatures.parameters(site.target)
    except RouteError as error:
        return MISSING, str(error)
    theirs = [p.name for p in found if p.kind not in _VARIADIC]
    ours = list(dict.fromkeys(site.names.get(name, name) for name in inputs))
    takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in found)
    required = [p.name for p in found if p.default is p.empty and p.name in theirs]
    unfilled = [name for name in required if name not in (*ours, *site.implied)]
    unknown = [name for name in ours if name not in theirs and not takes_any]
    shared = [name for name in theirs if name in ours]
    mismatches = {
        f"it also needs {', '.join(unfilled)}": bool(unfilled),
        f"it takes no {', '.join(unknown)}": bool(unknown),
        f"its order is {', '.join(shared)}": shared != [name for name in ours if name in theirs],
        str(site.adapter): site.adapter is not None,
    }
    if reasons := [reason for reason, applies in mismatches.items() if applies]:
        return ADAPTER, "; ".join(reasons)
    return (RESHAPE, site.reshape) if site.reshape else (NATIVE, "")


def _hooks_of(framework: str) -> Sequence[hooks.Hook]:
    if framework == "trl":
        from kernel_routes.trl.trainer import HOOKS

        return HOOKS
    from kernel_routes.verl.hooks import all_hooks

    return all_hooks()


def audit_framework(framework: str) -> Iterator[Fit]:
    try:
        listed = _hooks_of(framework)
    except Exception as error:  # The adapter subclasses the framework's own classes.
        yield Fit("hook", "on-policy", None, MISSING, f"importing it raised {error!r}", True)
        return
    for hook in listed:
        verdict, detail = judge_hook(hook)
        yield Fit("hook", "on-policy", hook.target, verdict, detail, verdict != NATIVE)


def audit(engine: str) -> Iterator[Fit]:
    groups = {
        "lifecycle": registration.hooks_of(engine, "lifecycle"),
        **{route.family or route.name: route.load(engine).HOOKS for route in selection.ROUTES},
        "recording": registration.hooks_of(engine, "recording"),
    }
    for name, group in groups.items():
        for listed in group:
            hook, verdict, detail = _judge_for_this_release(listed)
            # A server passes over an optional lifecycle hook that does not fit, too.
            is_excused = hook.optional and (verdict == MISSING or name == "lifecycle")
            is_broken = verdict != NATIVE and not is_excused
            yield Fit("hook", name, hook.target, verdict, detail, is_broken)
    for family in FAMILIES:
        if site := family.site_in(engine):
            judged = judge_site(list(family.inputs), site)
            yield Fit("definition", family.name, site.target, *judged)
        else:
            yield Fit("definition", family.name, None, MISSING, "no call site is known")
