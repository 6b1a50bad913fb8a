"""The estimate of `explain MODEL`, as text."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from kernel_routes import text
from kernel_routes.engines import coverage, report

_SIDES = ("stock", "routed")


def _memory(model: dict[str, Any]) -> str:
    estimates = model["estimates"]
    rows = [
        ["on each rank", *_SIDES],
        ["weights", text.size(model["weight_bytes"]), text.size(model["routed_bytes"])],
    ]
    if estimates["fits"]["stock"] is not None:
        rows.append(["fits (estimate)", *("yes" if estimates["fits"][s] else "no" for s in _SIDES)])
    if estimates["kv_tokens"]["stock"] is not None:
        before, after = (estimates["kv_tokens"][side] for side in _SIDES)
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


_LOAD_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "cache_bytes": ("KV cache needed", text.size),
    "fits": ("fits", lambda fits: "yes" if fits else "no"),
    "max_requests": ("such requests that fit", "{:,}".format),
    "kv_tokens": ("their tokens", "{:,}".format),
    "token_ms": ("milliseconds a token", "{:.2f}".format),
}


def _load_table(load: dict[str, Any]) -> str:
    rows = [["{requests:,} x {context:,} tokens (estimate)".format_map(load), *_SIDES]]
    for key, (title, show) in _LOAD_ROWS.items():
        values = [load[key][side] for side in _SIDES]
        if any(value is not None for value in values):
            rows.append([title, *("-" if value is None else show(value) for value in values)])
    return text.table(rows)


def _load_verdict(load: dict[str, Any]) -> str:
    fits = load["fits"]
    overfull = [side for side in _SIDES if fits[side] is False]
    if overfull:
        where = "either" if len(overfull) > 1 else f"the {overfull[0]}"
        can_queue = all(load["max_requests"][side] for side in overfull)
        result = "some requests would wait" if can_queue else "not even one request would"
        return f"Estimate: this load does not fit in {where} server: {result}."
    if load["speedup"] is None:
        return "There is no estimate of the time at this load. The notes above say why."
    return (
        f"Estimate: at this load, decode is {load['speedup']:.2f}x as fast. "
        "That is the GPU's time, without the host's or any prompt's."
    )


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
    parts = [
        "\n".join(map(text.printable, [heading, *model["notes"]])),
        "\n".join([*layers, *coverage.describe(model["served_share"], model["unserved"])]),
        _memory(model),
    ]
    if load := model["estimates"].get("load"):
        parts += [_load_table(load), _load_verdict(load)]
    else:
        parts.append(_speed(model["estimates"]))
    return "\n\n".join(parts)
