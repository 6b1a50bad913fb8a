"""The estimate of `explain MODEL`, as text."""

from collections import Counter
from typing import Any

from kernel_routes import text
from kernel_routes.engines import coverage, report


def _memory(model: dict[str, Any]) -> str:
    estimates = model["estimates"]
    sides = "stock", "routed"
    rows = [
        ["on each rank", *sides],
        ["weights", text.size(model["weight_bytes"]), text.size(model["routed_bytes"])],
    ]
    if estimates["fits"]["stock"] is not None:
        rows.append(["fits (estimate)", *("yes" if estimates["fits"][s] else "no" for s in sides)])
    if estimates["kv_tokens"]["stock"] is not None:
        before, after = (estimates["kv_tokens"][side] for side in sides)
        rows.append(
            ["KV cache tokens (estimate)", f"{before:,}", f"{after:,} ({after - before:+,})"]
        )
    return text.table(rows)


def _speed(estimates: dict[str, Any]) -> str:
    speedup = estimates["decode_speedup"]
    if speedup <= 1:
        return "Estimate: no fewer bytes are read, so packing gains no speed."
    sentences = [
        f"Estimate: reading fewer bytes makes decode at most {speedup:.2f}x as fast, at batch 1."
    ]
    if estimates["gains_from_overlap"]:
        sentences.append("Overlapped kernels can add a tenth on Hopper.")
    else:
        sentences.append("Attention, small kernels and the host take away from that.")
    return " ".join([*sentences, "Larger batches gain less."])


def _layers(name: str, route: dict[str, Any]) -> list[str]:
    kinds = Counter(map(coverage.pattern, route["served"]))
    return [
        f"{name} serves {len(route['served'])} layers, and declines {len(route['declined'])}",
        *(f"  serves {count} x {kind}" for kind, count in kinds.items()),
        *report.grouped("declines", route["declined"]),
    ]


def render(model: dict[str, Any]) -> str:
    heading = "{name} ({model_type}) in {engine} on {device}, TP {tp}".format_map(model)
    routes = {name: r for name, r in model["routes"].items() if r["served"] or r["declined"]}
    layers = [line for name, route in routes.items() for line in _layers(name, route)]
    parts = (
        "\n".join(map(text.printable, [heading, *model["notes"]])),
        "\n".join([*layers, *coverage.describe(model["served_share"], model["unserved"])]),
        _memory(model),
        _speed(model["estimates"]),
    )
    return "\n\n".join(parts)
