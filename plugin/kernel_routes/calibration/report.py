"""Calibration's table, for the log and for a bug report."""

from collections.abc import Iterable, Mapping

from kernel_routes import text
from kernel_routes.calibration import decision
from kernel_routes.calibration.contests import Record, Source
from kernel_routes.calibration.decision import Verdict

_HEADING = ("shape", "tokens", "stock us", "ours us", "speed-up", "tile", "verdict", "timings")
_SOURCES = {Source.CACHED: "cached", Source.MEASURED: "new", Source.UNSTEADY: "unsteady"}


def _word(verdict: Verdict) -> str:
    if verdict.why_not:
        return "stock"
    return "only beside an original" if verdict.why_not_freed else "ours"


def render(title: str, records: Iterable[Record], verdicts: Mapping[str, Verdict]) -> str:
    rows: list[tuple[object, ...]] = [_HEADING]
    for record in records:
        label, outcome = record.label, (_word(verdicts[record.label]), _SOURCES[record.source])
        for tokens, heat in record.round.times.items():
            best, speedup = decision.best(heat), f"{decision.speedup(heat):.2f}"
            times = f"{heat[decision.STOCK]:.1f}", f"{heat[best]:.1f}"
            rows.append((label, tokens, *times, speedup, best, *outcome))
            label, outcome = "", ("", "")
    return f"{title}\n{text.table(rows)}"
