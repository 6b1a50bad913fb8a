"""The packed-linear route over a whole model: which layers it takes, and which originals stay."""

from collections.abc import Iterable

from torch import Tensor

from kernel_routes import envs
from kernel_routes.cuda.device import gpu
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels import dispatch, eligibility
from kernel_routes.routes.linear.finding import LinearLayer
from kernel_routes.routes.linear.layer import RoutedLinear, routed
from kernel_routes.tiles import HOPPER, SEGMENTS
from kernel_routes.weights.entry import UNWATCHABLE, Entry


def _obstacle(layer: LinearLayer) -> str | None:
    if layer.is_in_encoder:
        return "an encoder runs no decode batches"
    if layer.gives_fp32:
        return "the engine is asked for FP32 logits"
    if reason := layer.obstacle or eligibility.obstacle(layer.module.weight):
        return reason
    return UNWATCHABLE if layer.module.weight.is_inference() else None


def _why_keep_all(loaded: LoadedModel, weight: Tensor) -> str | None:
    keep = envs.KEEP_ORIGINAL.get()
    if keep:
        return f"{envs.KEEP_ORIGINAL.name} is set"
    if loaded.can_sleep:
        return "sleep mode's pool would not give the memory back"
    if keep is None and loaded.storage_user:
        return f"{loaded.storage_user} needs its storage"
    if keep is None and weight.is_cuda and gpu(weight.get_device()).arch != HOPPER:
        return f"large batches were timed on sm_90 only; {envs.KEEP_ORIGINAL.name}=0 frees it"
    return None


class PackedLinear:
    def __init__(self, loaded: LoadedModel, layers: Iterable[LinearLayer]) -> None:
        loaded.require_resident_weights()
        self._declined: dict[str, str] = {}
        self._layers: dict[Entry, RoutedLinear] = {}
        segments, owners = SEGMENTS if loaded.is_invariant else None, dict[int, str]()
        # By configuration alone: this shapes the graph that an engine caches.
        for layer in layers:
            if reason := _obstacle(layer):
                self._declined[layer.name] = reason
            elif owner := owners.get(layer.module.weight.data_ptr()):
                self._declined[layer.name] = f"it shares its weight with {owner}"
            else:
                owners[layer.module.weight.data_ptr()] = layer.name
                why_keep = _why_keep_all(loaded, layer.module.weight) or layer.other_reader
                entry = Entry(layer.name, layer.module, why_keep)
                served = self._layers[entry] = routed(layer.module)
                served.entry, served.segments = entry, segments
                served.max_tokens = eligibility.max_tokens(entry.weight)
        self._held = loaded.store.hold(PackedWeight, self._layers)
        kinds = {(e.stored.shape, e.values is None): e.stored for e in self._held.made if e.stored}
        for packed in kinds.values():
            dispatch.preload(packed, segments)

    def report(self) -> RouteReport:
        held, notes = self._held, self._held.notes()
        if held.made and held.made[0].weight.is_cpu:
            notes += ("on the CPU this checks the route; it is slower than the stock path",)
        calls = {entry.name: self._layers[entry].calls for entry in held.made}
        declined = self._declined | held.not_made
        return RouteReport(calls, declined, held.nbytes, notes, held.read_unpacked(), held.kept())
