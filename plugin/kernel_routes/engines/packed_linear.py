"""The packed-linear route over a whole model: which layers it takes, and which originals stay."""

from collections.abc import Iterable

from torch import Tensor

from kernel_routes import envs
from kernel_routes.cuda.device import gpu
from kernel_routes.engines.linear_layers import LinearLayer
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.packed_layer import PackedLayer
from kernel_routes.engines.report import RouteReport
from kernel_routes.engines.weight_copies import WeightCopies
from kernel_routes.engines.weight_copy import UNWATCHABLE
from kernel_routes.ops import PackedWeight, eligibility, packed_gpu
from kernel_routes.tiles import HOPPER, SEGMENTS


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
        self._routed = self._route(loaded, layers)
        self.copies = WeightCopies("packed-linear", loaded, PackedWeight, self._routed)
        kinds = {(c.stored.shape, c.values is None): c.stored for c in self.copies.made if c.stored}
        for packed in kinds.values():
            assert isinstance(packed, PackedWeight)
            packed_gpu.preload(packed, SEGMENTS if loaded.is_invariant else None)

    def _route(self, loaded: LoadedModel, layers: Iterable[LinearLayer]) -> list[PackedLayer]:
        """Decides by configuration alone: this shapes the graph that an engine caches."""
        owners: dict[int, PackedLayer] = {}
        for layer in layers:
            reason = _obstacle(layer)
            if reason is None:
                weight = layer.module.weight
                if owner := owners.get(weight.data_ptr()):
                    reason = f"it shares its weight with {owner.name}"
                else:
                    owners[weight.data_ptr()] = PackedLayer(
                        layer.name,
                        layer.module,
                        eligibility.max_tokens(weight),
                        _why_keep_all(loaded, weight) or layer.other_reader,
                        invariant=loaded.is_invariant,
                    )
            if reason is not None:
                self._declined[layer.name] = reason
        return list(owners.values())

    def report(self) -> RouteReport:
        copies, notes = self.copies, self.copies.notes()
        if copies.made and not copies.buffers()[0].is_cuda:
            notes += ("on the CPU this checks the route; it is slower than the stock path",)
        calls = {layer.name: layer.calls for layer in copies.made}
        declined = self._declined | copies.not_made
        unpacked, kept = copies.read_unpacked(), copies.kept()
        return RouteReport(calls, declined, copies.nbytes, notes, unpacked, kept)
