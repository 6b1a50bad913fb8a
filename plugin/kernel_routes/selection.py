"""The route table, and which routes an environment selects. Imports neither torch nor an engine."""

import importlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType

from kernel_routes import envs, text, tiles
from kernel_routes.errors import ConfigError, RouteError

ENGINES = ("vllm", "sglang")
_AUX_GEMV = "aux-gemv"
_GATHER = "gather"
DETERMINISTIC = "deterministic-linear"
_ON_HOPPER = (("vllm", "sm_90"), ("sglang", "sm_90"))


@dataclass(frozen=True)
class Route:
    name: str
    slots: tuple[str, ...]  # Two routes that need one slot exclude each other.
    contract: str
    min_arch: int
    batch_invariant: bool
    # Where `auto` picks the route: each (engine, architecture) on which it was measured ahead of
    # the engine's own path. Lossless routes only. docs/measurements.md holds the evidence.
    measured_ahead: tuple[tuple[str, str], ...] = ()
    # The same against the engine's invariant mode, whose kernels are slower.
    measured_ahead_if_invariant: tuple[tuple[str, str], ...] = ()
    # For `auto`: its solution in the shipped definitions, which docs/preferred.json shows ahead.
    preferred_as: str | None = None
    may_be_in_auto: bool = True
    family: str | None = None  # Routes of one family share their code.
    tiled_kernels: tuple[str, ...] = ("linear",)
    builds_on: str | None = None  # It has no op of its own, and needs this route.
    is_model_specific: bool = False  # Otherwise it has a plan.py, for `explain` and `compile`.
    fixes_order: bool = False  # It asks every route for invariance, and promises every layer.
    needs: tuple[str, ...] = ()  # Naming it names these too.
    prefers: tuple[str, ...] = ()  # And turns these on, unless they are excluded or cannot run.
    # On a GPU with no measured row, start-up times it, and `auto` keeps it where it wins.
    is_calibrated: bool = False
    # It frees unpacked weights as they load, so start-up tests it before that, on scratch layers.
    packs_weights: bool = False
    is_all_or_none: bool = False  # It cannot leave only some layers of its kind to the engine.

    def ahead_in(self, target: "Target") -> tuple[tuple[str, str], ...]:
        if target.invariant_mode:
            return self.measured_ahead_if_invariant
        # Until a worker knows its device, it may not know its mode either.
        if not target.arch:
            return self.measured_ahead + self.measured_ahead_if_invariant
        return self.measured_ahead

    @property
    def module(self) -> str:
        """The name of its folder under routes/."""
        return (self.family or self.name).replace("-", "_")

    def load(self, part: str) -> ModuleType:
        """Imports an engine's hook module, "check" or "plan", from that folder."""
        return importlib.import_module(f"kernel_routes.routes.{self.module}.{part}")


def _aux_gemv(kind: str, contract: str, preferred_as: str | None = None) -> Route:
    return Route(
        f"{_AUX_GEMV}-{kind}",
        slots=(_AUX_GEMV,),
        contract=contract,
        min_arch=70,
        batch_invariant=False,
        measured_ahead=_ON_HOPPER if preferred_as else (),
        preferred_as=preferred_as,
        may_be_in_auto=preferred_as is not None,
        family=_AUX_GEMV,
        is_model_specific=True,
    )


# In the order in which they take layers: a model-specific route beats the linear routes.
ROUTES = (
    Route(
        _GATHER,
        slots=("all-gather",),
        contract="same bytes as the standard collective",
        min_arch=70,
        batch_invariant=True,
        may_be_in_auto=False,
        tiled_kernels=(),
    ),
    Route(
        "shard-projections",
        slots=("replicated-projections",),
        contract="replicated weights held once across TP ranks",
        min_arch=70,
        batch_invariant=True,
        may_be_in_auto=False,
        tiled_kernels=(),
        builds_on=_GATHER,
        is_model_specific=True,
    ),
    _aux_gemv("split", "exact weights, one launch per projection"),
    _aux_gemv("exact", "one launch, same bits as aux-gemv-split", "aux_projections-exact"),
    _aux_gemv("packed", "one launch on packed copies, same bits again"),
    _aux_gemv("fp13", "approximate: weights below 2^-14 move by at most 4.5e-7"),
    Route(
        "gated-residual",
        slots=("hyper-connection",),
        contract="same bits for every tile and batch",
        min_arch=70,
        batch_invariant=True,
        measured_ahead_if_invariant=_ON_HOPPER,
        preferred_as="gated_residual-gated",
        tiled_kernels=("down", "mix"),
        is_model_specific=True,
    ),
    Route(
        "exact-topk",
        slots=("qsa-topk",),
        contract="true top k, lower index wins ties, ascending order",
        min_arch=70,
        batch_invariant=True,
        measured_ahead=_ON_HOPPER,
        # SGLang's kernel for that mode has been neither timed nor shown to be right.
        measured_ahead_if_invariant=_ON_HOPPER,
        preferred_as="qsa_topk-exact",
        is_model_specific=True,
        tiled_kernels=(),
    ),
    Route(
        "packed-linear",
        slots=("linear-weights",),
        contract="weights bit for bit; FP32 accumulation",
        min_arch=80,
        batch_invariant=True,  # Where that is asked for.
        measured_ahead=_ON_HOPPER,
        preferred_as="linear_small_batch-packed",
        is_calibrated=True,
        packs_weights=True,
    ),
    Route(
        "packed-experts",
        slots=("expert-weights",),
        contract="expert weights bit for bit; FP32 accumulation",
        min_arch=80,
        batch_invariant=True,
        measured_ahead=_ON_HOPPER,
        preferred_as="fused_experts-packed",
        is_calibrated=True,
        packs_weights=True,
        tiled_kernels=(),
    ),
    Route(
        "packed-kv",
        slots=("kv-cache",),
        contract="every cached key and value bit for bit; FP32 accumulation",
        min_arch=80,
        batch_invariant=True,  # Prefill then takes the plugin's kernel too.
        measured_ahead=_ON_HOPPER,
        preferred_as="gqa_paged_decode-packed",
        is_calibrated=True,
        is_all_or_none=True,
        tiled_kernels=(),
    ),
    Route(
        "norm-activation",
        slots=("norm", "activation"),
        contract="RMSNorm and the gated activation, with the same bits for any batch",
        min_arch=70,
        batch_invariant=True,
        measured_ahead=_ON_HOPPER,
        preferred_as="add_rms_norm-dependent",
        tiled_kernels=(),
    ),
    Route(
        "deterministic-experts",
        slots=("experts", "expert-routing"),
        contract="same output bits for any batch, row position and expert-parallel size",
        min_arch=80,
        batch_invariant=True,
        may_be_in_auto=False,
        tiled_kernels=(),
        fixes_order=True,
        needs=(DETERMINISTIC,),  # For the gate, and for its checks of the engine's settings.
    ),
    Route(
        DETERMINISTIC,
        slots=("linear", "all-reduce"),
        contract="same output bits for any batch, row position and TP size",
        min_arch=80,
        batch_invariant=True,
        may_be_in_auto=False,
        fixes_order=True,
    ),
    Route(
        "on-policy",
        slots=("attention", "log-softmax"),
        contract="the server's log-probabilities are a patched trainer's",
        min_arch=80,
        batch_invariant=True,
        may_be_in_auto=False,
        tiled_kernels=(),
        fixes_order=True,
        needs=("norm-activation", "deterministic-experts", DETERMINISTIC),
        prefers=("packed-linear", "packed-experts", "packed-kv"),
    ),
)


@dataclass(frozen=True)
class Target:
    """Where the routes would run. What is not known yet is None, and rules nothing out."""

    engine: str | None = None
    arch: str | None = None  # "sm_90", "cpu", ...
    invariant_mode: str | None = None  # The setting that turned the engine's invariant mode on.
    own_switches: tuple[str, ...] = ()  # The forks' variables that the engine defines itself.


@dataclass(frozen=True)
class Selection:
    active: tuple[Route, ...]
    named: Mapping[str, str]  # Route name -> what set it. Such a route runs, or stops the server.
    left_out: Mapping[str, str]  # Route name -> why `auto` passed it over.
    warnings: tuple[str, ...]
    preferred: Mapping[str, str] = field(default_factory=dict)  # Route name -> which prefers it.
    candidates: tuple[str, ...] = ()  # Active routes that stay only if start-up times them ahead.

    @property
    def tiled_kernels(self) -> set[str]:
        return {kernel for route in self.active for kernel in route.tiled_kernels}


def normal(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def find(name: str, table: Sequence[Route] = ROUTES, others: Sequence[str] = ()) -> Route:
    for route in table:
        if route.name == normal(name):
            return route
    hint = text.suggestion(name, [*(route.name for route in table), *others])
    raise ConfigError(f"Unknown route {name!r}. {hint}")


def families() -> dict[str, Route]:
    """One route for each check and benchmark: of a family, the one that `auto` may pick."""
    ordered = sorted(ROUTES, key=lambda route: route.may_be_in_auto)
    return {route.family or route.name: route for route in ordered if not route.builds_on}


def _shared_slot(a: Route, b: Route) -> str | None:
    return next((slot for slot in a.slots if slot in b.slots), None)


def unsupported_reason(route: Route, target: Target) -> str | None:
    """Why the route cannot run there, if it cannot."""
    if target.invariant_mode and not route.batch_invariant:
        return f"its output bits depend on the batch size, and {target.invariant_mode} is set"
    if target.arch not in (None, "cpu"):
        number = str(target.arch).removeprefix("sm_")
        if not number.isdecimal() or int(number) < route.min_arch:
            return f"it needs an NVIDIA GPU of sm_{route.min_arch} or later, not {target.arch}"
    return None


def is_candidate(route: Route, target: Target, environment: envs.Environment | None = None) -> bool:
    """Whether `auto` leaves it to start-up's timings. No invariant mode's bits may follow those."""
    if not route.is_calibrated or target.invariant_mode or unsupported_reason(route, target):
        return False
    wanted = envs.CALIBRATE.get(environment)
    if wanted is not None:
        return wanted
    if target.arch is None:
        return not route.measured_ahead  # The others are in `auto` until the device is known.
    return target.arch != "cpu" and not tiles.has_measured_row(int(target.arch.removeprefix("sm_")))


def _why_not_auto(
    route: Route, target: Target, chosen: Sequence[Route], environment: envs.Environment | None
) -> str | None:
    for other in chosen:
        if slot := _shared_slot(route, other):
            return f"{other.name} holds the {slot} slot"
    if reason := unsupported_reason(route, target):
        return reason
    if is_candidate(route, target, environment):
        return None
    for engine, arch in route.ahead_in(target):
        if target.engine in (None, engine) and target.arch in (None, arch):
            return None
    where = f" on {target.arch}" if target.arch else ""
    path = "invariant mode" if target.invariant_mode else "own path"
    return f"it has not been measured ahead of the engine's {path}{where}; name it to use it"


def _read_list(items: Sequence[str], table: Sequence[Route]) -> tuple[dict[Route, str], set[Route]]:
    """The routes that the list names, and those that it excludes."""
    named = {}
    excluded = set()
    for item in items:
        try:
            if item.startswith("-"):
                excluded.add(find(item[1:], table))
            elif item != "auto":
                named[find(item, table, others=["auto"])] = envs.ROUTES.name
        except ConfigError as error:
            raise ConfigError(f"{envs.ROUTES.name}: {error}") from None
    return named, excluded


def is_listed(name: str) -> bool:
    named, _ = _read_list(envs.ROUTES.get(), ROUTES)
    return find(name) in named


def is_left_to_auto(name: str) -> bool:
    """Whether only `auto` asks for the route, which then keeps to the layers where it gains."""
    items = envs.ROUTES.get()
    named, _ = _read_list(items, ROUTES)
    return "auto" in items and not any(name in (r.name, *r.needs, *r.prefers) for r in named)


def _read_fork_switches(environment: envs.Environment | None) -> dict[Route, str]:
    gemv, fused, fp13 = (switch.get(environment) for switch in envs.FORK_SWITCHES)
    if fused and not (gemv or fp13):
        raise ConfigError(
            f"{envs.FORK_FUSED.name} does nothing alone. Add {envs.FORK_GEMV.name}=1, "
            f"or use {envs.ROUTES.name}={_AUX_GEMV}-exact instead."
        )
    wanted = (
        ("split", gemv and not (fused or fp13), envs.FORK_GEMV),
        ("exact", fused, envs.FORK_FUSED),
        ("fp13", fp13, envs.FORK_FP13),
    )
    return {find(f"{_AUX_GEMV}-{kind}"): switch.name for kind, is_on, switch in wanted if is_on}


def _read_b12x_switch(environment: envs.Environment | None) -> dict[Route, str]:
    return {find(_GATHER): envs.USE_B12X.name} if envs.USE_B12X.get(environment) else {}


# Each fork's slot, its switches, and the routes that they name.
_FORKS = (
    (_AUX_GEMV, envs.FORK_SWITCHES, _read_fork_switches),
    ("all-gather", (envs.USE_B12X,), _read_b12x_switch),
)


def _refuse_conflicts(named: Mapping[Route, str], excluded: set[Route]) -> None:
    for route, source in named.items():
        if route in excluded:
            raise ConfigError(
                f"{source} turns {route.name} on, and {envs.ROUTES.name} excludes it. Keep one."
            )
    for route, source in named.items():
        if route.builds_on and find(route.builds_on) not in named:
            raise ConfigError(
                f"{route.name}, set by {source}, needs {route.builds_on}. Add that to the list."
            )
    for a, b in itertools.combinations(named, 2):
        if slot := _shared_slot(a, b):
            raise ConfigError(
                f"{a.name} (set by {named[a]}) and {b.name} (set by {named[b]}) exclude each "
                f"other: each needs the {slot} slot. Keep one."
            )


def select(
    target: Target, environment: envs.Environment | None = None, table: Sequence[Route] = ROUTES
) -> Selection:
    """Raises ConfigError for a bad request, and RouteError for a named route that cannot run."""
    envs.validate(environment)
    items = envs.ROUTES.get(environment)
    named, excluded = _read_list(items, table)
    warnings = []
    engines_own = {}
    for slot, switches, read in _FORKS:
        if not any(switch.name in target.own_switches for switch in switches):
            named |= read(environment)
        elif names := ", ".join(switch.name for switch in switches if switch.is_set(environment)):
            warnings.append(f"This engine defines {names} itself, so the plugin leaves that to it.")
            engines_own[Route(f"the engine's own {slot} path", (slot,), "", 0, False)] = names
    for route in list(named):
        for name in route.needs:
            named.setdefault(find(name, table), route.name)
    _refuse_conflicts(named | engines_own, excluded)
    if any(route.name == _GATHER for route in named):
        envs.gather_max_tokens(environment)  # Raises for a bad value.
    fixing_order = [route for route in named if route.fixes_order]
    if fixing_order:
        target = replace(target, invariant_mode=fixing_order[0].name)
    for route, source in named.items():
        if reason := unsupported_reason(route, target):
            raise RouteError(f"{route.name}, set by {source}, cannot run: {reason}.")

    chosen = [*named, *engines_own]
    left_out = {}
    candidates = []
    preferred = {name: route.name for route in named for name in route.prefers}
    for route in (find(name, table) for name in preferred):
        if route not in {*named, *excluded} and not unsupported_reason(route, target):
            chosen.append(route)
    in_auto = [route for route in table if route.may_be_in_auto and "auto" in items]
    for route in in_auto:
        if route in chosen:
            continue
        if route in excluded:
            left_out[route.name] = f"{envs.ROUTES.name} excludes it"
        elif reason := _why_not_auto(route, target, chosen, environment):
            left_out[route.name] = reason
        else:
            chosen.append(route)
            if is_candidate(route, target, environment):
                candidates.append(route.name)

    active = tuple(route for route in table if route in chosen)
    if items and not active:
        warnings.append(f"{envs.ROUTES.name}={','.join(items)} selects no route here.")
    sources = {route.name: source for route, source in named.items()}
    return Selection(active, sources, left_out, tuple(warnings), preferred, tuple(candidates))
