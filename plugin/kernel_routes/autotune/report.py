"""Calibration's table, for the log and for a bug report."""

from collections.abc import Iterable, Mapping

from kernel_routes import text
from kernel_routes.autotune import decision
from kernel_routes.autotune.benchmark import Record, Source
from kernel_routes.autotune.decision import Verdict

_HEADING = ("shape", "tokens", "stock us", "ours us", "speed-up", "tile", "verdict", "timings")
_SOURCES = {Source.CACHED: "cached", Source.MEASURED: "new", Source.UNSTEADY: "unsteady"}


def _word(verdict: Verdict) -> str:
    if verdict.why_not:
        return "stock"
    return "only if kept unpacked" if verdict.why_not_freed else "ours"


def render(title: str, records: Iterable[Record], verdicts: Mapping[str, Verdict]) -> str:
    rows: list[tuple[object, ...]] = [_HEADING]
    for record in records:
        label = record.label
        outcome = (_word(verdicts[label]), _SOURCES[record.source])
        for tokens, timings in record.round.times.items():
            best = decision.best(timings)
            speedup = f"{decision.speedup(timings):.2f}"
            times = f"{timings[decision.STOCK]:.1f}", f"{timings[best]:.1f}"
            rows.append((label, tokens, *times, speedup, best, *outcome))
            label = ""  # Only a shape's first row shows these.
            outcome = ("", "")
    return f"{title}\n{text.table(rows)}"
