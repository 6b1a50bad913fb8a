"""Show which routes this environment selects, and why, and what they would gain on a model."""

import argparse
import json
from collections.abc import Collection
from typing import Any

from kernel_routes import envs, text, tiles
from kernel_routes.cli import model_report, target
from kernel_routes.errors import ConfigError
from kernel_routes.selection import ROUTES, Route

_MOST_REQUESTS = 1 << 20
_MOST_CONTEXT = 1 << 27
_USUAL_CONTEXT = 1024


def configure(parser: argparse.ArgumentParser) -> None:
    listed = (
        f"  {each.name} (default: {each.default})\n      {each.help}" for each in envs.REGISTRY
    )
    parser.epilog = "\n".join(["variables:", *listed])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub name or a folder: estimate its gain"
    )
    target.configure(parser)
    parser.add_argument(
        "--requests",
        type=target.count_up_to(_MOST_REQUESTS),
        metavar="N",
        help="estimate a load of so many requests at once (default with --context: 1)",
    )
    parser.add_argument(
        "--context",
        type=target.count_up_to(_MOST_CONTEXT),
        metavar="TOKENS",
        help=f"each request's length in that load (default with --requests: {_USUAL_CONTEXT})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _reason(route: Route, request: target.Request) -> str:
    selection = request.selection
    if source := selection.named.get(route.name):
        return f"named in {source}" if source == envs.ROUTES.name else f"set by {source}"
    if route in selection.active and route.name in selection.preferred:
        return f"turned on by {selection.preferred[route.name]}"
    if route.name in selection.candidates:
        where = "" if request.arch else " on a GPU with no measured row"
        return f"start-up will measure it{where}, and keep it where it wins"
    if route in selection.active:
        measured = route.measured_ahead or route.measured_ahead_if_invariant
        places = ", ".join(f"{engine} on {arch}" for engine, arch in measured)
        return f"picked by auto for {places}{'' if route.measured_ahead else ', if invariant'}"
    unasked = f"not in {envs.ROUTES.name}"
    if request.arch and request.is_candidate(route):
        unasked += "; with auto it is a candidate, and start-up will measure it"
    return selection.left_out.get(route.name, unasked)


def _state(route: dict[str, Any]) -> str:
    if route["candidate"]:
        return "candidate"
    return "on" if route["active"] else "off"


def _tiles(
    arch: str | None, environment: envs.Environment, kernels: Collection[str]
) -> list[dict[str, Any]]:
    number = int(arch.removeprefix("sm_")) if arch and arch != "cpu" else 0
    if number < min(tiles.TABLE):
        return []
    row = tiles.architecture(number)
    described = []
    for (kernel, tokens), tile in tiles.examples(row.example, environment, kernels).items():
        is_measured = number == row.example.arch and kernel in row.measured
        if tiles.forced_size(kernel, tokens, environment):
            source = envs.TILE.name
        else:
            source = "the table, measured" if is_measured else "the table, not measured"
        described.append(
            {
                "kernel": kernel,
                "tokens": tokens,
                "tile": str(tile),
                "shared_kib": tile.shared_bytes // 1024,
                "source": source,
            }
        )
    return described


def _estimate(request: target.Request, arguments: argparse.Namespace) -> dict[str, Any]:
    from kernel_routes.tools import estimate
    from kernel_routes.tools.step_time import Load

    load = None
    if arguments.requests or arguments.context:
        load = Load(arguments.requests or 1, arguments.context or _USUAL_CONTEXT)
    with envs.applied(request.environment):
        return estimate.summary(request.plan(), load)


def run(arguments: argparse.Namespace) -> int:
    if arguments.model is None and (arguments.tp or arguments.dtype):
        raise ConfigError("--tp and --dtype need a MODEL.")
    if arguments.model is None and (arguments.requests or arguments.context):
        raise ConfigError("--requests and --context need a MODEL.")
    request = target.Request(arguments)
    environment = request.environment
    selection = request.selection
    warnings = request.warnings + [
        f"{envs.PLUGIN_ALLOW_LISTS[engine]} does not list kernel_routes, so {engine} will not "
        "load the plugin."
        for engine in request.engines
        if selection.active and not envs.allows_plugin(engine, environment)
    ]
    described = [
        {
            "name": route.name,
            "active": route in selection.active,
            "candidate": route.name in selection.candidates,
            "reason": _reason(route, request),
            "slots": route.slots,
            "contract": route.contract,
            "preferred_as": route.preferred_as,
        }
        for route in ROUTES
    ]
    chosen = _tiles(request.arch, environment, selection.tiled_kernels or envs.TILED_KERNELS)
    model = _estimate(request, arguments) if request.config else None
    if arguments.json:
        active = [route.name for route in selection.active]
        summary: dict[str, Any] = {
            "active": active,
            "routes": described,
            "tiles": chosen,
            "warnings": warnings,
        }
        if model:
            summary["model"] = model
        print(json.dumps(summary, indent=2))
        return 0
    rows = [(r["name"], _state(r), r["contract"], r["reason"]) for r in described]
    if model:  # The estimate covers no model-specific route.
        general = {route.name for route in ROUTES if not route.is_model_specific}
        rows = [row for row in rows if row[0] in general]
    print(text.table([("route", "state", "contract", "why"), *rows]))
    if model:
        print(f"\n{model_report.render(model)}")
    elif chosen:
        heading = ("kernel", "tokens up to", "rows x tokens x stages", "shared KiB", "from")
        print(f"\n{text.table([heading, *(list(tile.values()) for tile in chosen)])}")
    if selection.active and not model:
        print("\nThe model narrows this: name it, or read the server's log after warm-up.")
    for warning in warnings:
        print(f"warning: {text.printable(warning)}")
    return 0
