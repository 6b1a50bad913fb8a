"""Which planned layers either linear route may own."""

from collections.abc import Iterator

from kernel_routes.layers.linear import finding
from kernel_routes.planning.layers import Kind, Layer
from kernel_routes.planning.model import PlannedModel


def find_layers(model: PlannedModel) -> Iterator[tuple[Layer, str | None]]:
    """Each layer, with the reason why it is unsupported, if it is."""
    for layer in model.of_kind(Kind.LINEAR, Kind.ROUTER, Kind.HEAD):
        if layer.bits < 16:
            yield layer, "it is quantized"
        else:
            yield layer, finding.BYPASSED if finding.is_read_directly(layer.name) else None
