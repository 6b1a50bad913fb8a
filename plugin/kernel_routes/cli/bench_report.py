"""The timings of `bench`, as a table and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from kernel_routes import text
from kernel_routes.errors import ConfigError
from kernel_routes.validate.results import Timing

_MODES = ("with PDL overlap", "without PDL overlap")  # In the order of `Timing.speedups`.


def _cell(timing: Timing, kernel: str) -> str:
    found = [times[kernel] for times in (timing.chained, timing.spaced) if kernel in times]
    return " / ".join(f"{microseconds:.1f}" for microseconds in found)


def summarize(timings: Sequence[Timing]) -> str:
    names = list(dict.fromkeys(name for t in timings for name in t.chained))
    rows: list[Sequence[object]] = [("case", "tokens", *names, "speed-up", "")]
    for t in timings:
        cells = [_cell(t, name) for name in names]
        ratios = " / ".join(f"{ratio:.2f}" for ratio in t.speedups)
        rows.append((t.case, t.tokens, *cells, ratios, "" if t.served else "left to stock"))
    for tokens in sorted({t.tokens for t in timings if t.served and t.stock}):
        speedups = [t.speedups for t in timings if t.tokens == tokens and t.served]
        means = [statistics.geometric_mean(ratios) for ratios in zip(*speedups, strict=True)]
        blanks = [""] * len(names)
        rows.append(("geometric mean", tokens, *blanks, " / ".join(f"{m:.2f}" for m in means), ""))
    return text.table(rows)


def plot(results: dict[str, list[Timing]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    results = {route: timings for route, timings in results.items() if timings[0].stock}
    if not results:
        raise ConfigError("--plot draws speed-ups, and these timings have no baseline.")
    figure = Figure(figsize=(10, 3.6 * len(results)), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(results), 2, sharey="row", squeeze=False)
    for pair, (route, timings) in zip(grid, results.items(), strict=True):
        for mode, axes in enumerate(pair):
            for case in dict.fromkeys(t.case for t in timings):
                points = [(t.tokens, t.speedups[mode]) for t in timings if t.case == case]
                axes.plot(*zip(*points, strict=True), marker="o", label=case)
            axes.axhline(1, color="gray", linewidth=1)
            axes.set(title=f"{route}, {_MODES[mode]}", xlabel="tokens")
            ticks = sorted({t.tokens for t in timings})
            axes.set_xscale("log")
            axes.set_xticks(ticks, labels=map(str, ticks), fontsize="small")
            axes.minorticks_off()
        pair[0].set_ylabel(f"speed-up over {timings[0].stock}")
        pair[1].legend(fontsize="small")
    try:
        figure.savefig(path)
    except ValueError as error:
        raise ConfigError(f"--plot: {error}") from error
