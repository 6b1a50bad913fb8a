"""The deterministic-experts route over a whole model: what it takes, and what it cannot promise."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.formats.stored import DTYPES
from kernel_routes.layers.linear.ranks import EngineTransport
from kernel_routes.layers.moe import self_tests
from kernel_routes.layers.moe.layer import ExpertLayer, ServedExperts, find
from kernel_routes.ops import join_partials, routing
from kernel_routes.ops.experts import shape_unsupported_reason
from kernel_routes.routes.deterministic_experts.router import ServedRouter
from kernel_routes.routes.deterministic_experts.self_tests import routings
from kernel_routes.tiles import SEGMENTS

NAME = "deterministic-experts"
UNEVEN = "are not held in equal, consecutive ranges, so their bits follow the number of ranks"
OTHER_ROUTER = "keep the engine's router, which is no plain softmax and top k"


@dataclass(frozen=True)
class Router:
    """A plain softmax and top k."""

    experts: int
    renormalize: bool
    replace_by: Callable[[ServedRouter], object]


@dataclass(frozen=True)
class Placement:
    """What an engine says of a layer that has no obstacle."""

    router: Router | None
    why_uneven: str | None  # Unless each rank of the TP group holds its own range of whole experts.
    skips_all_reduce: bool = False  # A hook keeps the engine from summing the result again.


def cut(cure: str) -> str:
    return f"are cut along their inner width, so their bits follow the TP size: add {cure}"


def kernel_unsupported_reason(
    device: object, dtype: torch.dtype, experts: int, hidden: int, inner: int
) -> str | None:
    if dtype not in DTYPES:
        return f"its weights are {str(dtype).removeprefix('torch.')}"
    return shape_unsupported_reason((experts, 2 * inner, hidden), (experts, hidden, inner))


def _unsupported_reason(layer: ExpertLayer) -> str | None:
    if layer.unsupported_reason:
        return layer.unsupported_reason
    w2 = layer.module.w2_weight
    reason = kernel_unsupported_reason(w2.device, w2.dtype, *w2.shape)
    return reason or routing.unsupported_reason(max(w2.shape[0], layer.top_k), layer.top_k)


class DeterministicExperts:
    def __init__(
        self,
        loaded: LoadedModel,
        layers: Iterable[ExpertLayer],
        place: Callable[[ExpertLayer], Placement],
        transport: EngineTransport,
    ) -> None:
        self._served: dict[str, ServedExperts | ServedRouter] = {}
        self._declined: dict[str, str] = {}
        self._self_tests: list[SelfTest] = []
        caveats, kinds = Counter[str](), {}
        for layer in layers:
            if reason := _unsupported_reason(layer):
                self._declined[layer.name] = reason
                continue
            placement, w2 = place(layer), layer.module.w2_weight
            served = self._served[layer.name] = find(layer.module) or ServedExperts(layer)
            served.shards = 1 if placement.why_uneven else transport.size
            served.transport = transport if transport.size > 1 else None
            served.gives_total = placement.skips_all_reduce
            loaded.owners[layer.module] = NAME
            kinds[w2.shape, served.entries[1].stored is None, layer.top_k] = served
            if placement.why_uneven:
                caveats[placement.why_uneven] += 1
            if (router := placement.router) and not routing.unsupported_reason(
                router.experts, layer.top_k
            ):
                ours = ServedRouter(router.experts, layer.top_k, router.renormalize, w2.device)
                self._served[f"{layer.name}.router"] = ours
                router.replace_by(ours)
                self._self_tests.append(SelfTest(routings, (router.experts, *ours.settings)))
            else:
                caveats[OTHER_ROUTER] += 1
        for served in kinds.values():
            served.preload()
            is_packed = served.entries[1].stored is not None
            self._self_tests.append(
                self_tests.of(served.layer, is_packed=is_packed, segments=SEGMENTS)
            )
            w2 = served.layer.module.w2_weight
            join_partials(torch.zeros((transport.size, 1), device=w2.device).float(), w2.dtype)
        self._notes = tuple(f"{count} layers of experts {what}" for what, count in caveats.items())
        for note in self._notes:
            loaded.log.warning("%s: %s.", NAME, note)

    def self_tests(self) -> list[SelfTest]:
        return self._self_tests

    def report(self) -> RouteReport:
        calls = {name: served.calls for name, served in self._served.items()}
        return RouteReport(calls, dict(self._declined), 0, self._notes)
