"""The packed-linear route over a whole model: which layers it takes."""

from collections.abc import Iterable

from kernel_routes.engines.linear_layers import LinearLayer
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.packed_layer import PackedLayer
from kernel_routes.engines.report import RouteReport
from kernel_routes.engines.weight_copies import UNWATCHABLE, WeightCopies
from kernel_routes.ops import PackedWeight, eligibility, linear_cuda


def _obstacle(layer: LinearLayer) -> str | None:
    if layer.is_in_encoder:
        return "an encoder runs no decode batches"
    if layer.gives_fp32:
        return "the engine is asked for FP32 logits"
    return layer.obstacle or eligibility.obstacle(layer.module.weight)


class PackedLinear:
    def __init__(self, loaded: LoadedModel, layers: Iterable[LinearLayer]) -> None:
        loaded.require_resident_weights()
        self._declined: dict[str, str] = {}
        self._routed = self._route(layers)
        self.copies = WeightCopies("packed-linear", loaded, PackedWeight, self._routed)
        for layer in self.copies.made:
            assert layer.stored is not None
            linear_cuda.preload([layer.stored], layer.max_tokens)

    def _route(self, layers: Iterable[LinearLayer]) -> list[PackedLayer]:
        """Decides by configuration alone: this shapes the graph that an engine caches."""
        owners: dict[int, PackedLayer] = {}
        for layer in layers:
            reason = _obstacle(layer)
            if reason is None:
                weight = layer.module.weight
                if weight.is_inference():
                    reason = UNWATCHABLE
                elif owner := owners.get(weight.data_ptr()):
                    reason = f"it shares its weight with {owner.name}"
                else:
                    owners[weight.data_ptr()] = PackedLayer(
                        layer.name, layer.module, eligibility.max_tokens(weight)
                    )
            if reason is not None:
                self._declined[layer.name] = reason
        return list(owners.values())

    def report(self) -> RouteReport:
        copies, notes = self.copies, self.copies.notes()
        if copies.made and not copies.made[0].weight.is_cuda:
            notes += ("on the CPU this checks the route; it is slower than the stock path",)
        calls = {layer.name: layer.calls for layer in copies.made}
        declined = self._declined | copies.not_made
        return RouteReport(calls, declined, copies.nbytes, notes, copies.read_unpacked())
