"""The packed-kv route's report, the same in both engines."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernel_routes import text
from kernel_routes.engines.report import RouteReport
from kernel_routes.formats.kv_cache import slot_bytes
from kernel_routes.layers.attention.paged import PagedAttention
from kernel_routes.layers.fusion.rope import Fusions

NAME = "packed-kv"


@dataclass(frozen=True)
class PackedKV:
    attention: PagedAttention
    fusions: Fusions

    def report(self) -> RouteReport:
        layers = self.attention.layers
        shapes = [layer.shape for layer in layers.values()]
        packed = sum(shape.kv_heads * slot_bytes(shape.head_size) for shape in shapes)
        plain = sum(shape.kv_heads * 4 * shape.head_size for shape in shapes)
        note = (
            f"a token takes {text.size(packed)} of cache in place of {text.size(plain)}, "
            f"so {plain / packed:.2f} times as many fit"
        )
        calls = {name: layer.calls for name, layer in layers.items()}
        notes = note, *self.fusions.notes()
        return RouteReport(calls, {}, self.attention.nbytes, notes, only_scratch=True)


@dataclass(frozen=True)
class Declined:
    """An engine gives all layers pages of one size, so the route serves all of them or none."""

    layer_names: Sequence[str]
    reason: str

    def report(self) -> RouteReport:
        return RouteReport({}, dict.fromkeys(self.layer_names, self.reason), 0)
