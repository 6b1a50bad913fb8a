"""The route table, and which routes an environment selects. Imports neither torch nor an engine."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernel_routes import envs
from kernel_routes.errors import ConfigError, RouteError

ENGINES = ("vllm", "sglang")


@dataclass(frozen=True)
class Route:
    name: str
    slots: tuple[str, ...]  # Two routes that claim one slot exclude each other.
    contract: str
    min_arch: int
    batch_invariant: bool
    # Where `auto` picks the route: each (engine, architecture) on which it was measured ahead of
    # the engine's own path. Lossless routes only. docs/measurements.md holds the evidence.
    measured_ahead: tuple[tuple[str, str], ...] = ()

    @property
    def module(self) -> str:
        """The name of its hook module under each engine, and of its check and benchmark."""
        return self.name.replace("-", "_")


ROUTES = (
    Route(
        "packed-linear",
        slots=("linear",),
        contract="weights bit for bit; FP32 accumulation",
        min_arch=80,
        batch_invariant=False,  # Large batches take the engine's own kernel.
        measured_ahead=(("vllm", "sm_90"), ("sglang", "sm_90")),
    ),
)


@dataclass(frozen=True)
class Target:
    """Where the routes would run. What is not known yet is None, and rules nothing out."""

    engine: str | None = None
    arch: str | None = None  # "sm_90", "cpu", ...
    invariant_mode: str | None = None  # The setting that turned the engine's invariant mode on.


@dataclass(frozen=True)
class Selection:
    active: tuple[Route, ...]
    named: frozenset[str]  # Asked for by name: such a route runs, or stops the server.
    left_out: Mapping[str, str]  # Route name -> why `auto` passed it over.
    warnings: tuple[str, ...]


def find(name: str, table: Sequence[Route] = ROUTES, others: Sequence[str] = ()) -> Route:
    for route in table:
        if route.name == name.strip().lower().replace("_", "-"):
            return route
    hint = envs.suggestion(name, [*(route.name for route in table), *others])
    raise ConfigError(f"Unknown route {name!r}. {hint}")


def _shared_slot(a: Route, b: Route) -> str | None:
    return next((slot for slot in a.slots if slot in b.slots), None)


def obstacle(route: Route, target: Target) -> str | None:
    """Why the route cannot run there, if it cannot."""
    if target.invariant_mode and not route.batch_invariant:
        return f"its output bits depend on the batch size, and {target.invariant_mode} is set"
    if target.arch not in (None, "cpu"):
        number = str(target.arch).removeprefix("sm_")
        if not number.isdecimal() or int(number) < route.min_arch:
            return f"it needs an NVIDIA GPU of sm_{route.min_arch} or later, not {target.arch}"
    return None


def _why_not_auto(route: Route, target: Target, chosen: Sequence[Route]) -> str | None:
    for other in chosen:
        if slot := _shared_slot(route, other):
            return f"{other.name} holds the {slot} slot"
    if reason := obstacle(route, target):
        return reason
    for engine, arch in route.measured_ahead:
        if target.engine in (None, engine) and target.arch in (None, arch):
            return None
    where = f" on {target.arch}" if target.arch else ""
    return f"it has not been measured ahead of the engine's own path{where}; name it to use it"


def _read_request(items: Sequence[str], table: Sequence[Route]) -> tuple[list[Route], set[Route]]:
    """The routes that the list names, and those that it excludes."""
    named, excluded = [], set()
    for item in dict.fromkeys(items):
        try:
            if item.startswith("-"):
                excluded.add(find(item[1:], table))
            elif item != "auto":
                named.append(find(item, table, others=["auto"]))
        except ConfigError as error:
            raise ConfigError(f"{envs.ROUTES.name}: {error}") from None
    for route in excluded.intersection(named):
        raise ConfigError(f"{envs.ROUTES.name} both names and excludes {route.name}. Keep one.")
    for a, b in itertools.combinations(named, 2):
        if slot := _shared_slot(a, b):
            raise ConfigError(
                f"{a.name} and {b.name}, both set by {envs.ROUTES.name}, exclude each other: "
                f"each claims the {slot} slot. Keep one."
            )
    return named, excluded


def select(
    target: Target, environment: envs.Environment | None = None, table: Sequence[Route] = ROUTES
) -> Selection:
    """Raises ConfigError for a bad request, and RouteError for a named route that cannot run."""
    envs.validate(environment)
    items = envs.ROUTES.get(environment)
    named, excluded = _read_request(items, table)
    for route in named:
        if reason := obstacle(route, target):
            raise RouteError(f"{route.name}, set by {envs.ROUTES.name}, cannot run: {reason}.")

    chosen, left_out = list(named), {}
    for route in table if "auto" in items else ():
        if route in named:
            continue
        if route in excluded:
            left_out[route.name] = f"{envs.ROUTES.name} excludes it"
        elif reason := _why_not_auto(route, target, chosen):
            left_out[route.name] = reason
        else:
            chosen.append(route)

    nothing_left = f"{envs.ROUTES.name}={','.join(items)} selects no route here."
    return Selection(
        active=tuple(route for route in table if route in chosen),
        named=frozenset(route.name for route in named),
        left_out=left_out,
        warnings=(nothing_left,) if items and not chosen else (),
    )
