"""The packed-experts route over a whole model. It frees every unpacked weight that it serves."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from kernel_routes import envs, selection
from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.cuda.device import arch_name
from kernel_routes.engines import session
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.layers.moe import reasons
from kernel_routes.layers.moe import self_tests as expert_self_tests
from kernel_routes.layers.moe.layer import PARAMETERS, ExpertLayer, ServedExperts
from kernel_routes.ops.experts import shape_unsupported_reason
from kernel_routes.routes.packed_experts import autotune
from kernel_routes.weights import freed_tensor, loading
from kernel_routes.weights.entry import UNWATCHABLE
from kernel_routes.weights.store import Holding

NAME = "packed-experts"


def kernel_unsupported_reason(
    device: torch.device, dtype: torch.dtype, experts: int, hidden: int, inner: int
) -> str | None:
    """Needs only the sizes, so it works before the layer has weights."""
    return unsupported_reason_on(arch_name(device), dtype, experts, hidden, inner)


def unsupported_reason_on(
    arch: str, dtype: torch.dtype, experts: int, hidden: int, inner: int
) -> str | None:
    if dtype != torch.bfloat16:
        return f"its weights are {str(dtype).removeprefix('torch.')}, not bfloat16"
    if reason := selection.unsupported_reason(selection.find(NAME), selection.Target(arch=arch)):
        return reason
    if envs.KEEP_ORIGINAL.get():
        return f"{envs.KEEP_ORIGINAL.name} is set, and experts are not held twice"
    return shape_unsupported_reason((experts, 2 * inner, hidden), (experts, hidden, inner))


def unsupported_reason(loaded: LoadedModel, layer: ExpertLayer) -> str | None:
    if layer.unsupported_reason:
        return layer.unsupported_reason
    w13, w2 = (getattr(layer.module, name) for name in PARAMETERS)
    if reason := shape_unsupported_reason(w13.shape, w2.shape):
        return reason
    if reason := kernel_unsupported_reason(w2.device, w2.dtype, *w2.shape):
        return reason
    needs_storage = loaded.storage_user and envs.KEEP_ORIGINAL.get() is None
    return reasons.first(
        {
            f"{loaded.storage_owner} holds its weights": loaded.storage_owner,
            f"{loaded.storage_user} needs its weights' storage": needs_storage,
            "its weights are not contiguous": not (w13.is_contiguous() and w2.is_contiguous()),
            UNWATCHABLE: w13.is_inference() or w2.is_inference(),
        }
    )


def _why_decline(loaded: LoadedModel, layer: ExpertLayer) -> str | None:
    if reason := unsupported_reason(loaded, layer):
        return reason
    verdict = loaded.verdict(NAME, autotune.label(layer))
    return verdict.unsupported_reason(is_freed=True) if verdict else None


def benchmarks(
    engine: str, loaded: LoadedModel, layers: Iterable[ExpertLayer]
) -> Iterator[Benchmark]:
    return (autotune.of(engine, layer) for layer in layers if not unsupported_reason(loaded, layer))


def self_tests(loaded: LoadedModel, layers: Iterable[ExpertLayer]) -> Iterator[SelfTest]:
    served = (layer for layer in layers if not _why_decline(loaded, layer))
    return (expert_self_tests.of(layer, is_packed=True) for layer in served)


def _why_not_freed(loaded: LoadedModel, layer: ExpertLayer) -> str | None:
    """For weights that were not packed as they were loaded."""
    weights = [getattr(layer.module, name) for name in PARAMETERS]
    plain = [weight for weight in weights if freed_tensor.values_of(weight) is None]
    if plain and loaded.can_sleep:
        return "it was loaded unpacked into sleep mode's pool, which keeps the memory"
    if any(freed_tensor.is_aliased(weight) for weight in plain):
        return "another tensor shares its storage"
    return None


def create_weights(
    original: Callable[..., Any], method: Any, layer: Any, *args: Any, **kw: Any
) -> Any:
    """The wrapper for both engines' unquantized methods."""
    create = partial(original, method, layer, *args, **kw)
    if not session.is_chosen(NAME):  # `auto` hooks this before it knows the device.
        return create()
    return loading.create_blank(create, layer, lambda weight: weight.ndim == 3)


def preallocate(
    loaded: LoadedModel,
    layers: Iterable[ExpertLayer],
    prepare: Callable[[Any], None] = lambda module: None,
) -> None:
    """Has the weights packed as they are loaded. `prepare` gets each layer that will be served."""
    if loaded.offloads_weights:
        return
    for layer in layers:
        if _why_decline(loaded, layer):
            continue
        prepare(layer.module)
        for name in PARAMETERS:
            loading.preallocate(PackedWeight, f"{layer.name}.{name}", getattr(layer.module, name))


class PackedExperts:
    def __init__(self, loaded: LoadedModel, layers: Iterable[ExpertLayer]) -> None:
        loaded.require_resident_weights()
        self._declined: dict[str, str] = {}
        self._served: list[ServedExperts] = []
        for layer in layers:
            if reason := _why_decline(loaded, layer) or _why_not_freed(loaded, layer):
                self._declined[layer.name] = reason
            else:
                self._served.append(ServedExperts(layer))
        # A holding knows a weight by its layer's name, so each parameter has its own.
        w13 = loaded.store.hold(PackedWeight, [served.entries[0] for served in self._served])
        w2 = loaded.store.hold(PackedWeight, [served.entries[1] for served in self._served])
        self._held = Holding(w13.bound, w13.made + w2.made, w13.not_made | w2.not_made)
        self._is_on_cpu = loaded.device.type == "cpu"
        one_of_each_kind = {
            (each.entries[1].weight.shape, each.layer.top_k, each.layer.activation.name): each
            for each in self._served
        }
        for served in one_of_each_kind.values():
            served.preload()

    def report(self) -> RouteReport:
        held = self._held
        notes = held.notes()
        if self._served and self._is_on_cpu:
            notes += ("on the CPU this checks the route; it is slower than the stock path",)
        calls = {served.layer.name: served.calls for served in self._served}
        # The op reads plain weights too, so a layer whose weight was given back is still served.
        unpacked = held.declined() | held.read_unpacked()
        return RouteReport(calls, self._declined, held.nbytes, notes, unpacked, held.kept())
