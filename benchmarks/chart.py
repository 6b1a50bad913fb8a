"""Draws the README's chart of speed-up by load, from the files that `serving.py --json` writes.

    python benchmarks/chart.py docs/results/{qwen,llama}*.json --output docs/speedup.png

It needs matplotlib, and no GPU.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.figure import Figure

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
THROUGHPUT_SWEEPS = ("loads", "chat", "full-cache")
GROUP_WIDTH = 0.84  # The bars of one load, as a share of the distance between loads.

Load = tuple[int, int, int]  # Requests at once, tokens in and tokens out.


class Series(NamedTuple):
    """One server's speed-ups over the stock server of its own file."""

    shape: str
    server: str
    engine: str
    gpu: str
    speedups: dict[Load, float]


def throughputs(server: dict[str, Any], sweeps: list[str]) -> dict[Load, float]:
    return {
        (load["at_once"], load["tokens_in"], load["tokens_out"]): load["output_throughput"]
        for load in server["loads"]
        if load["sweep"] in sweeps
    }


def read(path: Path, sweeps: list[str], routes: list[str]) -> list[Series]:
    record = json.loads(path.read_text())
    servers = record["servers"]
    if "stock" not in servers:
        raise SystemExit(f"{path} has no stock server to compare with.")
    stock = throughputs(servers.pop("stock"), sweeps)
    found = []
    for name, server in servers.items():
        if server["routes"] not in routes:
            continue
        own = throughputs(server, sweeps)
        speedups = {load: own[load] / stock[load] for load in own if load in stock}
        if not speedups:
            raise SystemExit(f"{path} has no load of {' or '.join(sweeps)} for {name} and stock.")
        engine = ENGINES[record["engine"]]
        found.append(Series(record["shape"], name, engine, record["gpu"], speedups))
    return found


def label(series: Series, has_many_gpus: bool) -> str:
    parts = [series.shape, series.engine]
    if series.server != "auto":
        parts.append(series.server)
    if has_many_gpus:
        parts.append(series.gpu)
    return ", ".join(parts)


def draw(all_series: list[Series]) -> Figure:
    loads = sorted({load for series in all_series for load in series.speedups})
    gpus = sorted({series.gpu for series in all_series})
    # Series that differ only in their engine are neighbours, in two shades of one hue.
    by_hue: dict[tuple[str, str, str], list[Series]] = {}
    for series in all_series:
        by_hue.setdefault((series.shape, series.server, series.gpu), []).append(series)

    inches = max(8, 1 + 0.42 * len(loads) * len(all_series))
    figure = Figure(figsize=(inches, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    width = GROUP_WIDTH / len(all_series)
    offset = (width - GROUP_WIDTH) / 2
    for hue, group in enumerate(by_hue.values()):
        for series in sorted(group, key=lambda series: series.engine != "vLLM"):
            shade = 0 if series.engine == "vLLM" else 1
            bars = axes.bar(
                [loads.index(load) + offset for load in series.speedups],
                [speedup - 1 for speedup in series.speedups.values()],
                width=0.92 * width,
                bottom=1,
                color=colormaps["tab20"]((2 * hue + shade) % 20),
                label=label(series, len(gpus) > 1),
            )
            numbers = [f"{speedup:.2f}" for speedup in series.speedups.values()]
            axes.bar_label(bars, numbers, padding=2, fontsize=9)
            offset += width

    axes.axhline(1, color="black", linewidth=1)
    axes.use_sticky_edges = False
    axes.margins(x=0.02, y=0.1)
    ticks = [f"{n} at once\n{prompt} tokens in, {answer} out" for n, prompt, answer in loads]
    axes.set_xticks(range(len(loads)), ticks)
    axes.tick_params(axis="x", length=0)
    axes.yaxis.set_major_formatter("{x:.2f}x")
    axes.set(xlabel="Requests", ylabel="Speed-up over the stock engine")
    axes.set_title(f"Output tokens a second, on {' and '.join(gpus)}")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=min(3, len(by_hue)), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--output", type=Path, required=True, metavar="PNG")
    parser.add_argument("--sweeps", nargs="+", choices=THROUGHPUT_SWEEPS, default=["loads"])
    parser.add_argument("--routes", nargs="+", default=["auto"], help="the servers to draw")
    options = parser.parse_args()
    all_series = []
    for path in options.files:
        all_series += read(path, options.sweeps, options.routes)
    if not all_series:
        parser.error(f"no file has a server with the routes {' or '.join(options.routes)}")
    draw(all_series).savefig(options.output)


if __name__ == "__main__":
    main()
