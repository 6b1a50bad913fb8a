"""The packed-kv route's report, the same in both engines."""

from collections import Counter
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
    engine_notes: tuple[str, ...] = ()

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
        gauges = self._overflow_gauges()
        overflow_note = (
            f"{gauges['overflow_entries']:,} slots have overflowed, and "
            f"{text.size(gauges['overflow_host_bytes'])} of host memory is pinned for such slots"
        )
        notes = note, overflow_note, *self.engine_notes, *self.fusions.notes()
        return RouteReport(
            calls, {}, self.attention.nbytes, notes, only_scratch=True, gauges=gauges
        )

    def _overflow_gauges(self) -> dict[str, int]:
        """On a GPU they are at least as new as the last call."""
        gauges: Counter[str] = Counter()
        for pool in self.attention.pools.values():
            pool.refresh_stats()
            stats = pool.stats()
            gauges["overflow_entries"] += stats.entries_in_use
            gauges["overflow_capacity"] += stats.capacity
            gauges["overflow_host_bytes"] += stats.host_bytes
            gauges["overflow_shortages"] += pool.shortages
            gauges["overflow_lost_slots"] += stats.lost_slots
        return dict(gauges)


@dataclass(frozen=True)
class Declined:
    """An engine gives all layers pages of one size, so the route serves all of them or none."""

    layer_names: Sequence[str]
    reason: str

    def report(self) -> RouteReport:
        return RouteReport({}, dict.fromkeys(self.layer_names, self.reason), 0)


# An encoder or a recurrent model. It starts even if the route is named, as in envs/fast-decode.env.
WITHOUT_A_CACHE = Declined(("the model",), "it has no KV cache")
