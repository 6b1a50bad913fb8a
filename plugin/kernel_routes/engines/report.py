"""The start-up report: what each route serves, what it declined, and what that costs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from kernel_routes import text
from kernel_routes.engines.coverage import Coverage, pattern

NOT_CALLED = "no step has called it; the engine may run it inside a fused kernel"
_MOST_DETAIL_LINES = 12


@dataclass(frozen=True)
class RouteReport:
    calls: Mapping[str, int]  # For each served layer. A CUDA graph counts once, when captured.
    declined: Mapping[str, str]  # Layer -> reason.
    extra_bytes: int
    notes: tuple[str, ...] = ()
    # Served layers whose unpacked weight is read in place of a packed copy -> reason.
    unpacked: Mapping[str, str] = field(default_factory=dict)
    # Packed layers that keep their unpacked weight too -> reason.
    kept: Mapping[str, str] = field(default_factory=dict)
    # The route only shards its layers' parameters, which saves memory. The engine runs the layers.
    only_shards: bool = False
    # The route serves no weights, and `extra_bytes` is its scratch.
    only_scratch: bool = False
    # Metrics that change while the server runs, by their names in metrics.py.
    gauges: Mapping[str, int] = field(default_factory=dict)

    @property
    def layers_run(self) -> int:
        return sum(count > 0 for count in self.calls.values())

    @property
    def idle_layers(self) -> list[str]:
        """Those that the route took and no call has reached. It may list them as declined."""
        given_up = [name for name, reason in self.declined.items() if reason == NOT_CALLED]
        return [name for name, count in self.calls.items() if not count] + given_up


def grouped(label: str, reasons: Mapping[str, str]) -> list[str]:
    """One line for all the layers that differ only in their numbers and share a reason."""
    groups = Counter((pattern(name), reason) for name, reason in reasons.items())
    lines = [f"  {label} {count} x {name}: {reason}" for (name, reason), count in groups.items()]
    if len(lines) > _MOST_DETAIL_LINES:
        lines[_MOST_DETAIL_LINES:] = [f"  ... and {len(lines) - _MOST_DETAIL_LINES} more kinds"]
    return lines


def render(
    title: str,
    reports: Mapping[str, RouteReport],
    left_out: Mapping[str, str],
    coverage: Coverage | None = None,
    has_draft_model: bool = False,
) -> str:
    rows: list[tuple[object, ...]] = [("route", "layers run", "declined", "memory")]
    details = coverage.lines(has_draft_model) if coverage else []
    for name, report in reports.items():
        run = f"{report.layers_run} of {len(report.calls)}"
        memory = ("+" if report.extra_bytes >= 0 else "") + text.size(report.extra_bytes)
        rows.append((name, run, len(report.declined), memory))
        idle = {layer: "no call has reached the op" for layer, n in report.calls.items() if not n}
        details += [f"{name}: {note}" for note in report.notes]
        details += grouped("declined", report.declined)
        details += grouped("read unpacked", report.unpacked)
        details += grouped("kept the unpacked weight of", report.kept)
        details += grouped("not run yet", idle)
    details += [f"auto left out {name}: {reason}" for name, reason in left_out.items()]
    return "\n".join([title, *([text.table(rows)] if reports else []), *details])
