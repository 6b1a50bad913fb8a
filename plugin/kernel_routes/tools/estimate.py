"""Takes a model's config through the chosen routes' plans: what they would serve, and compile."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from kernel_routes import text
from kernel_routes.cuda import dry_run
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.engines import coverage
from kernel_routes.errors import RouteError
from kernel_routes.gpus import Card
from kernel_routes.planning import meta_model
from kernel_routes.planning.builder import Builder
from kernel_routes.planning.caches import CacheKind, LayerCache
from kernel_routes.planning.config import Config
from kernel_routes.planning.layers import Kind, Layer
from kernel_routes.planning.model import Estimate, PlannedModel
from kernel_routes.routes.deterministic_linear import whole_mlp
from kernel_routes.selection import DETERMINISTIC, Route, Selection, find
from kernel_routes.tools import at_load
from kernel_routes.tools.at_load import Side
from kernel_routes.tools.step_time import Load
from kernel_routes.weights.store import memory_bound

# About what both engines give the weights and the KV cache by default.
MEMORY_SHARE = 0.9
# Packing a smaller share of the bytes that a token reads gains under 5%.
_LITTLE_SHARE = 0.2


@dataclass
class Deployment:
    """One rank's share of a model, on a card or with None on the CPU."""

    config: Config
    engine: str
    card: Card | None
    model: PlannedModel
    notes: list[str]
    candidates: tuple[str, ...]  # The routes that start-up will time.
    estimates: dict[Route, Estimate] = field(default_factory=dict)


def _model_notes(model: PlannedModel, lacks_encoders: bool) -> list[str]:
    notes = []
    if quantization := model.config.quantization:
        read = [(layer.bits, layer.read_share * layer.nbytes) for layer in model.layers]
        share = sum(nbytes for bits, nbytes in read if bits == 16) / sum(n for _, n in read)
        verdict = ", so there is little to gain" if share < _LITTLE_SHARE else ""
        notes.append(
            f"It is quantized ({quantization.method}){verdict}: only the layers that stay in "
            f"bfloat16 can be packed, and those are {share:.0%} of the bytes read for one token."
        )
    if model.dtype == torch.float16:
        notes.append("It is in float16, and only bfloat16 is packed, so there is nothing to gain.")
    if lacks_encoders:
        notes.append("Only its language model is counted: Transformers does not know the rest.")
    for layer in model.of_kind(Kind.ENCODER):
        size = text.size(layer.nbytes)
        notes.append(f"Its encoders, of {size}, count whole on each rank. Decode reads none of it.")
    if model.family.has_own_routes:
        notes.append("This family also has routes of its own, which are left out here.")
    return notes


def _kv_room(card: Card | None, weight_bytes: int) -> int | None:
    if card is None or card.memory_gib is None:
        return None
    return int(MEMORY_SHARE * card.memory_gib * 2**30) - weight_bytes


def _in_8_bits(cache: LayerCache) -> LayerCache:
    if cache.kind is CacheKind.INDEXER_KEYS:
        return cache
    return replace(cache, token_bytes=cache.token_bytes // 2)


def plan(
    config: Config,
    selection: Selection,
    engine: str,
    card: Card | None,
    ranks: int,
    dtype: str | None = None,
    *,
    is_invariant: bool = False,
) -> Deployment:
    dtype = dtype or config.dtype or "unknown"
    assumptions = []
    if dtype not in ("bfloat16", "float16"):
        assumptions.append(f"Its type is {dtype}, so this assumes a server with --dtype bfloat16.")
        dtype = "bfloat16"
    if selection.candidates:
        assumptions.append("This assumes that start-up times each candidate ahead on every shape.")
    built = meta_model.build(config)
    # That route stops a server whose ranks do not hold whole experts.
    is_expert_parallel = find("on-policy") in selection.active
    can_replicate = find(DETERMINISTIC) in selection.active and not config.quantization
    has_whole_mlps = can_replicate and whole_mlp.is_needed(built.text_config, ranks)
    builder = Builder(
        config,
        built,
        ranks,
        engine,
        is_expert_parallel=is_expert_parallel,
        has_whole_mlps=has_whole_mlps,
    )
    layers = list(builder.layers())
    caches = builder.caches.found
    if config.quantizes_kv_cache:
        assumptions.append("Its checkpoint asks for a quantized KV cache, so this assumes 8 bits.")
        caches = [_in_8_bits(cache) for cache in caches]
    room = _kv_room(card, sum(layer.nbytes for layer in layers))
    is_invariant |= any(route.fixes_order for route in selection.active)
    bound = math.inf if room is None else memory_bound(room, 0)
    gpu = card.gpu if card else None
    model = PlannedModel(
        config,
        built.text_config,
        layers,
        caches,
        getattr(torch, dtype),
        ranks,
        gpu,
        is_invariant,
        room_for_copies=bound,
        engine=engine,
    )
    notes = _model_notes(model, built.lacks_encoders) + assumptions
    deployment = Deployment(config, engine, card, model, notes, selection.candidates)
    for route in selection.active:
        if route.is_model_specific:
            continue
        try:
            deployment.estimates[route] = route.load("plan").estimate(route.name, model)
        except RouteError as error:
            raise RouteError(f"{route.name} cannot run. {error}") from error
        notes += deployment.estimates[route].notes
    return deployment


def _bytes_of(layer: Layer, dtype: torch.dtype) -> coverage.LayerBytes:
    kind = str(dtype).removeprefix("torch.") if layer.bits == 16 else f"{int(layer.bits)}-bit"
    if layer.kind is Kind.EXPERTS:
        kind += " experts"
    return coverage.LayerBytes((layer.name,), layer.nbytes, layer.read_share * layer.nbytes, kind)


def _sides(deployment: Deployment, found: coverage.Coverage) -> dict[str, Side]:
    model, card = deployment.model, deployment.card
    estimates = deployment.estimates.values()
    token_bytes = {name: n for each in estimates for name, n in each.cache_token_bytes.items()}
    caches = [
        replace(cache, token_bytes=token_bytes.get(cache.name, cache.token_bytes))
        for cache in model.caches
    ]
    scratch = max((each.scratch_bytes for each in estimates), default=0)
    overhead = sum(each.cache_overhead_bytes for each in estimates)
    packed_weights = {name: weight.nbytes for name, weight in model.stored.items()}
    return {
        "stock": Side(_kv_room(card, found.weight_bytes), model.caches),
        "routed": Side(
            _kv_room(card, found.routed_bytes + scratch + overhead),
            caches,
            packed_caches=token_bytes.keys(),
            packed_weights=packed_weights | model.packed_experts,
            overlaps=_gains_from_overlap(deployment),
        ),
    }


def _gains_from_overlap(deployment: Deployment) -> bool:
    """PDL overlap was measured on Hopper, in dense models with packed layers and routed norms."""
    model = deployment.model
    norms = deployment.estimates.get(find("norm-activation"))
    is_hopper = model.gpu is not None and model.gpu.arch == 90
    if not is_hopper or any(model.of_kind(Kind.EXPERTS)) or norms is None:
        return False
    all_packed = all(layer.name in model.stored for layer in model.of_kind(Kind.LINEAR))
    return all_packed and any(layer.name in norms.served for layer in model.of_kind(Kind.NORM))


def summary(deployment: Deployment, load: Load | None = None) -> dict[str, Any]:
    model = deployment.model
    estimates = deployment.estimates
    served = {name: nbytes for each in estimates.values() for name, nbytes in each.served.items()}
    layers = [_bytes_of(layer, model.dtype) for layer in model.layers]
    found = coverage.measure(layers, served, sum(each.extra_bytes for each in estimates.values()))
    read = sum(layer.read_share * served.get(layer.name, layer.nbytes) for layer in model.layers)
    sides = _sides(deployment, found)
    figures: dict[str, Any] = {
        "fits": {name: side.fits() for name, side in sides.items()},
        "kv_tokens": {name: side.kv_tokens() for name, side in sides.items()},
        "decode_speedup": sum(layer.read_bytes for layer in layers) / read,
        "gains_from_overlap": _gains_from_overlap(deployment),
    }
    notes = list(deployment.notes)
    if load is not None:
        figures["load"] = at_load.summary(model, deployment.card, sides, load)
        notes += at_load.notes(model, deployment.card, load)
    return {
        **asdict(found),
        "name": deployment.config.source,
        "model_type": model.text_config.model_type,
        "engine": deployment.engine,
        "device": deployment.card.name if deployment.card else "CPU",
        "tp": model.ranks,
        "routes": {
            route.name: asdict(each) | {"served": list(each.served)}
            for route, each in estimates.items()
        },
        "estimates": figures,
        "notes": notes,
    }


def kernels(deployment: Deployment) -> set[KernelSpec]:
    """Every kernel that a start compiles. A plan yields some, and prepares the rest's launches."""
    assert deployment.model.gpu is not None
    with dry_run.on(deployment.model.gpu) as found:
        for route, estimate in deployment.estimates.items():
            module = route.load("plan")
            named = list(module.preload(deployment.model, estimate))
            if route.name in deployment.candidates and hasattr(module, "calibration_kernels"):
                named += module.calibration_kernels(deployment.model, estimate)
            found.update(named)
    return found
