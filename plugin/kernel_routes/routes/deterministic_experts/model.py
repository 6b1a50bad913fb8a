"""The deterministic-experts route over a whole model: what it takes, and what it cannot promise."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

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
from kernel_routes.routes.deterministic_experts.gate import ServedGate
from kernel_routes.routes.deterministic_experts.router import Router, ServedRouter, Sigmoid
from kernel_routes.tiles import SEGMENTS

NAME = "deterministic-experts"
UNEVEN = "are not held in equal, consecutive ranges, so their bits follow the number of ranks"
OTHER_ROUTER = "keep the engine's router, which is no plain softmax and top k"
_GATES = ("gate", "shared_expert_gate")


@dataclass(frozen=True)
class Placement:
    """What an engine says of a layer that the route can serve."""

    router: Router | None
    why_uneven: str | None  # Unless each rank of the TP group holds its own range of whole experts.
    skips_all_reduce: bool = False  # A hook keeps the engine from summing the result again.
    shared_block: str | None = None  # Its block's name, if the shared expert is on the main stream.


def tp_caveat(cure: str) -> str:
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
        self._served: dict[str, ServedExperts | ServedRouter | ServedGate] = {}
        self._declined: dict[str, str] = {}
        self._self_tests: list[SelfTest] = []
        self._caveats = Counter[str]()  # With the number of layers that each applies to.
        one_of_each_kind = {}
        for layer in layers:
            if reason := _unsupported_reason(layer):
                self._declined[layer.name] = reason
                continue
            placement = place(layer)
            served = self._serve_experts(layer, placement, transport)
            self._serve_router(layer, served, placement.router)
            if placement.shared_block is not None:
                self._serve_block(loaded, placement.shared_block, layer.module.w2_weight.dtype)
            loaded.owners[layer.module] = NAME
            is_packed = served.entries[1].stored is not None
            one_of_each_kind[layer.module.w2_weight.shape, is_packed, layer.top_k] = served
        for served in one_of_each_kind.values():
            self._preload(served, transport)
        self._notes = tuple(
            f"{count} layers of experts {caveat}" for caveat, count in self._caveats.items()
        )
        for note in self._notes:
            loaded.log.warning("%s: %s.", NAME, note)

    def _serve_experts(
        self, layer: ExpertLayer, placement: Placement, transport: EngineTransport
    ) -> ServedExperts:
        served = find(layer.module) or ServedExperts(layer)  # packed-experts may serve it already.
        served.shards = 1 if placement.why_uneven else transport.size
        served.transport = transport if transport.size > 1 else None
        served.gives_total = placement.skips_all_reduce
        self._served[layer.name] = served
        if placement.why_uneven:
            self._caveats[placement.why_uneven] += 1
        return served

    def _serve_router(
        self, layer: ExpertLayer, experts: ServedExperts, router: Router | None
    ) -> None:
        if router is None or router.rule.unsupported_reason():
            self._caveats[OTHER_ROUTER] += 1
            return
        served = ServedRouter(router.rule, layer.top_k, layer.module.w2_weight.device)
        self._served[f"{layer.name}.router"] = served
        router.replace_by(served)
        if isinstance(router.rule, Sigmoid):
            experts.scale = 1.0
        self._self_tests.append(router.rule.self_test())

    def _serve_block(self, loaded: LoadedModel, name: str, dtype: torch.dtype) -> None:
        """Leaves the shared expert to deterministic-linear, and takes the gates that it cannot."""
        children: dict[str, Any] = dict(loaded.model.get_submodule(name).named_children())
        for key, child in children.items():
            if key.startswith("shared_expert"):
                loaded.on_main_stream.update(child.modules())
            if key not in _GATES:
                continue
            is_engines_linear = hasattr(child, "quant_method")
            if not is_engines_linear or child.weight.dtype == torch.float32:
                served = ServedGate(child, dtype, returns_bias=is_engines_linear)
                self._served[f"{name}.{key}"] = served
                loaded.owners[child] = NAME

    def _preload(self, served: ServedExperts, transport: EngineTransport) -> None:
        """Compiles the layer's kernels and the reduction's, and adds the layer's self-test."""
        served.preload()
        is_packed = served.entries[1].stored is not None
        self._self_tests.append(self_tests.of(served.layer, is_packed=is_packed, segments=SEGMENTS))
        w2 = served.layer.module.w2_weight
        join_partials(torch.zeros((transport.size, 1), device=w2.device).float(), w2.dtype)

    def self_tests(self) -> list[SelfTest]:
        return self._self_tests

    def report(self) -> RouteReport:
        calls = {name: served.calls for name, served in self._served.items()}
        return RouteReport(calls, dict(self._declined), 0, self._notes)
