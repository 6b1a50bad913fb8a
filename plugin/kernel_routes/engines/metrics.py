"""Prometheus gauges, set after warm-up and after a weight update, and never within a step.

While a route with gauges of its own is on, they are also set every few seconds.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from kernel_routes.engines.report import RouteReport
from kernel_routes.selection import ROUTES

# A name, label values and a number, in plain types, since vLLM sends it between processes.
Sample = tuple[str, dict[str, str], float]
_HELP = {
    "on": "1 if the route serves any layer on this rank.",
    "layers_served": "Layers that the route serves.",
    "layers_declined": "Layers of its kind that the route leaves to the engine.",
    "saved_bytes": "Memory that the route saves. Negative if it holds copies.",
    "weight_updates": "Weight update calls that succeeded while the route was on.",
    "served_share": "The share of the weight bytes read for one token that routes serve.",
    "overflow_entries": "Slots of the packed KV cache that hold an entry of the overflow pool.",
    "overflow_capacity": "Entries of the overflow pool, on the GPU and in host memory.",
    "overflow_host_bytes": "Host memory that the overflow pool has pinned.",
    "overflow_shortages": "Writes so far for which the overflow pool could not grow enough.",
    "overflow_lost_slots": "Slots so far that found the overflow pool full. None was served.",
}


def samples(
    place: dict[str, str], reports: Mapping[str, RouteReport], share: float, updates: int
) -> list[Sample]:
    """A route that is off has its rows too, so that an alert can tell off from absent."""
    found: list[Sample] = [("served_share", place, share)]
    for route in ROUTES:
        report = reports.get(route.name, RouteReport({}, {}, 0))
        values = {
            "on": bool(report.calls),
            "layers_served": len(report.calls),
            "layers_declined": len(report.declined),
            "saved_bytes": -report.extra_bytes,
            "weight_updates": updates if report.calls else 0,
            **report.gauges,
        }
        found += [(name, place | {"route": route.name}, float(n)) for name, n in values.items()]
    return found


def change_while_serving(found: Iterable[Sample]) -> bool:
    return any(name.startswith("overflow_") for name, _, _ in found)


@functools.cache
def _gauge(name: str, labels: tuple[str, ...]) -> Any:
    # Both engines bring it. An early import would come before they choose its multiprocess mode.
    from prometheus_client import Gauge

    return Gauge(f"kernel_routes_{name}", _HELP[name], labels, multiprocess_mode="mostrecent")


def publish(found: Iterable[Sample]) -> None:
    for name, labels, value in found:
        _gauge(name, tuple(labels)).labels(**labels).set(value)
