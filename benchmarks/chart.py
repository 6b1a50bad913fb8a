"""Draws the README's chart of speed-up by load, from the files that `serving.py --json` writes.

    python benchmarks/chart.py docs/results/qwen3-*h100.json --output docs/speedup.png

It needs matplotlib, and no GPU.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
THROUGHPUT_SWEEPS = ("long", "loads", "chat", "full-cache", "full-dense-cache")
FP8_CACHE = "stock, FP8 cache"
SERVERS = ["auto", FP8_CACHE]
GROUP_WIDTH = 0.84  # The bars of one load, as a share of the distance between loads.

Load = tuple[int, int, int]  # Requests at once, tokens in and tokens out.


class Series(NamedTuple):
    """One server's speed-ups over the stock server of its own file."""

    shape: str
    server: str
    engine: str
    gpu: str
    speedups: dict[Load, float]


def throughputs(server: dict[str, Any], sweep: str) -> dict[Load, float]:
    return {
        (load["at_once"], load["tokens_in"], load["tokens_out"]): load["output_throughput"]
        for load in server["loads"]
        if load["sweep"] == sweep
    }


def read(path: Path, sweep: str, names: list[str]) -> list[Series]:
    record = json.loads(path.read_text())
    servers = record["servers"]
    stock = throughputs(servers["stock"], sweep) if "stock" in servers else {}
    found = []
    for name in names:
        own = throughputs(servers[name], sweep) if name in servers else {}
        speedups = {load: own[load] / stock[load] for load in own if load in stock}
        if speedups:
            engine = ENGINES[record["engine"]]
            gpu = " ".join(record["gpu"].split()[:2])  # Without its memory.
            found.append(Series(record["shape"], name, engine, gpu, speedups))
    return found


def label(series: Series, has_many_gpus: bool) -> str:
    parts = [series.shape, series.engine]
    if series.server == FP8_CACHE:
        parts.append("stock with an FP8 cache (lossy)")
    elif series.server != "auto":
        parts.append(series.server)
    if has_many_gpus:
        parts.append(series.gpu)
    return ", ".join(parts)


def style(series: Series, shapes: list[str]) -> dict[str, Any]:
    """A shape has a hue, and an engine a shade of it."""
    if series.server == FP8_CACHE:
        return {"color": "white", "edgecolor": "gray", "hatch": "////"}
    shade = 0 if series.engine == "vLLM" else 1
    return {"color": colormaps["tab20"]((2 * shapes.index(series.shape) + shade) % 20)}


def draw_sweep(axes: Axes, panel: list[Series], shapes: list[str], has_many_gpus: bool) -> None:
    loads = list(dict.fromkeys(load for series in panel for load in series.speedups))
    width = GROUP_WIDTH / len(panel)
    offset = (width - GROUP_WIDTH) / 2
    for series in sorted(panel, key=lambda s: (s.server == FP8_CACHE, s.shape, s.engine != "vLLM")):
        bars = axes.bar(
            [loads.index(load) + offset for load in series.speedups],
            [speedup - 1 for speedup in series.speedups.values()],
            width=0.92 * width,
            bottom=1,
            label=label(series, has_many_gpus),
            **style(series, shapes),
        )
        numbers = [f"{speedup:.2f}" for speedup in series.speedups.values()]
        axes.bar_label(bars, numbers, padding=2, fontsize=9)
        offset += width

    axes.axhline(1, color="black", linewidth=1)
    axes.use_sticky_edges = False
    axes.margins(x=0.02, y=0.12)
    ticks = [f"{n} at once\n{prompt:,} in, {answer:,} out" for n, prompt, answer in loads]
    axes.set_xticks(range(len(loads)), ticks)
    axes.tick_params(axis="x", length=0)
    axes.yaxis.set_major_formatter("{x:.2f}x")
    axes.set_ylabel("Speed-up over stock")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=9)


def draw(panels: list[list[Series]]) -> Figure:
    all_series = [series for panel in panels for series in panel]
    shapes = sorted({series.shape for series in all_series})
    gpus = sorted({series.gpu for series in all_series})
    figure = Figure(figsize=(9, 3.2 * len(panels)), dpi=110, layout="constrained")
    figure.suptitle(f"Output tokens a second, on {' and '.join(gpus)}")
    rows = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, panel in zip(rows, panels, strict=True):
        draw_sweep(axes, panel, shapes, len(gpus) > 1)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--output", type=Path, required=True, metavar="PNG")
    parser.add_argument(
        "--sweeps",
        nargs="+",
        choices=THROUGHPUT_SWEEPS,
        default=["long", "loads"],
        help="a row each",
    )
    parser.add_argument("--servers", nargs="+", default=SERVERS, help="those to draw")
    options = parser.parse_args()
    panels = []
    for sweep in options.sweeps:
        panel = [series for path in options.files for series in read(path, sweep, options.servers)]
        if not panel:
            parser.error(f"no file has the sweep {sweep} for stock and one of those servers")
        panels.append(panel)
    draw(panels).savefig(options.output)


if __name__ == "__main__":
    main()
