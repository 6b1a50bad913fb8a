"""Takes a model's config through the chosen routes' plans: what they would serve, and compile."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from kernel_routes import routes
from kernel_routes.cuda import rehearsal
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.engines import coverage
from kernel_routes.errors import CheckpointError, RouteError
from kernel_routes.gpus import Card
from kernel_routes.planning.config import Config
from kernel_routes.planning.layers import Builder, Kind, Layer
from kernel_routes.planning.model import Forecast, PlannedModel
from kernel_routes.weights.store import memory_bound

# About what both engines give the weights and the KV cache by default.
MEMORY_SHARE = 0.9


@dataclass
class Deployment:
    """One rank's share of a model, on a card or with None on the CPU."""

    config: Config
    engine: str
    card: Card | None
    model: PlannedModel
    kv_bytes: int  # For one token.
    notes: list[str]
    candidates: tuple[str, ...]  # The routes that start-up will time.
    forecasts: dict[routes.Route, Forecast] = field(default_factory=dict)


def _limits(config: Config, dtype: str) -> list[str]:
    """What can be said of any family."""
    if quantization := config.quantization:
        return [
            f"It is quantized ({quantization.method}), so there is little to gain: only its head, "
            "and any other layer that stays in bfloat16, can be packed."
        ]
    if dtype == "float16":
        return ["It is in float16, and only bfloat16 is packed, so there is nothing to gain."]
    return []


def _kv_room(card: Card | None, weight_bytes: int) -> int | None:
    if card is None or card.memory_gib is None:
        return None
    return int(MEMORY_SHARE * card.memory_gib * 2**30) - weight_bytes


def plan(
    config: Config,
    selection: routes.Selection,
    engine: str,
    card: Card | None,
    ranks: int,
    dtype: str | None = None,
    *,
    is_invariant: bool = False,
) -> Deployment:
    dtype = dtype or config.dtype or "unknown"
    notes = _limits(config, dtype)
    if dtype not in ("bfloat16", "float16"):
        notes.append(f"Its type is {dtype}, so this assumes a server with --dtype bfloat16.")
        dtype = "bfloat16"
    if selection.candidates:
        notes.append("This assumes that start-up times each candidate ahead on every shape.")
    if config.has_encoder:
        notes.append("Only its language model is counted, and not its encoders.")
    try:
        builder = Builder(config, ranks, engine)
    except CheckpointError as error:
        raise CheckpointError(" ".join([*_limits(config, dtype), str(error)])) from None
    layers = list(builder.layers())
    room = _kv_room(card, sum(layer.nbytes for layer in layers))
    is_invariant |= any(route.fixes_order for route in selection.active)
    bound = math.inf if room is None else memory_bound(room, 0)
    gpu = card.gpu if card else None
    model = PlannedModel(
        config, layers, getattr(torch, dtype), ranks, gpu, is_invariant, bound, engine
    )
    deployment = Deployment(
        config, engine, card, model, builder.kv_bytes, notes, selection.candidates
    )
    # No family that is known has a model-specific route's layers.
    for route in (route for route in selection.active if not route.is_model_specific):
        try:
            deployment.forecasts[route] = route.load("plan").forecast(route.name, model)
        except RouteError as error:
            raise RouteError(f"{route.name} cannot run. {error}") from error
    return deployment


def _bytes_of(layer: Layer, dtype: torch.dtype) -> coverage.LayerBytes:
    kind = str(dtype).removeprefix("torch.") if layer.bits == 16 else f"{layer.bits}-bit"
    kind += " experts" if layer.kind is Kind.EXPERTS else ""
    return coverage.LayerBytes((layer.name,), layer.nbytes, layer.read_share * layer.nbytes, kind)


def summary(deployment: Deployment) -> dict[str, Any]:
    model, forecasts = deployment.model, deployment.forecasts
    served = {name: nbytes for each in forecasts.values() for name, nbytes in each.served.items()}
    layers = [_bytes_of(layer, model.dtype) for layer in model.layers]
    found = coverage.measure(layers, served, sum(each.extra_bytes for each in forecasts.values()))
    read = sum(layer.read_share * served.get(layer.name, layer.nbytes) for layer in model.layers)
    scratch = max((each.scratch_bytes for each in forecasts.values()), default=0)
    sizes = {"stock": found.weight_bytes, "routed": found.routed_bytes + scratch}
    rooms = {side: _kv_room(deployment.card, nbytes) for side, nbytes in sizes.items()}
    return {
        **asdict(found),
        "name": deployment.config.source,
        "model_type": deployment.config.model_type,
        "engine": deployment.engine,
        "device": deployment.card.name if deployment.card else "CPU",
        "tp": model.ranks,
        "routes": {
            route.name: asdict(each) | {"served": list(each.served)}
            for route, each in forecasts.items()
        },
        "estimates": {
            "fits": {side: None if room is None else room > 0 for side, room in rooms.items()},
            "kv_tokens": {
                side: room and max(0, room) // max(1, deployment.kv_bytes)
                for side, room in rooms.items()
            },
            "decode_speedup": sum(layer.read_bytes for layer in layers) / read,
        },
        "notes": deployment.notes,
    }


def kernels(deployment: Deployment) -> set[KernelSpec]:
    """All that a start would compile. A plan yields some, and prepares launches for the rest."""
    assert deployment.model.gpu is not None
    with rehearsal.on(deployment.model.gpu) as found:
        for route, forecast in deployment.forecasts.items():
            module = route.load("plan")
            named = list(module.preload(deployment.model, forecast))
            if route.name in deployment.candidates and hasattr(module, "calibration_kernels"):
                named += module.calibration_kernels(deployment.model, forecast)
            found.update(named)
    return found
