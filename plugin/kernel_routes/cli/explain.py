"""Show which routes this environment selects, and why. Exits 2 on bad or conflicting flags."""

import argparse
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kernel_routes import envs, gpus, packages, routes, text, tiles
from kernel_routes.cli import env_file


def _card(value: str) -> gpus.Card:
    try:
        return gpus.find(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _arch(value: str) -> str:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", value.lower())
    if match is None and value.lower() != "cpu":
        return f"sm_{_card(value).arch}"
    return f"sm_{match[1]}{match[2]}" if match else "cpu"


def configure(parser: argparse.ArgumentParser) -> None:
    listed = (
        f"  {each.name} (default: {each.default})\n      {each.help}" for each in envs.REGISTRY
    )
    parser.epilog = "\n".join(["variables:", *listed])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--env-file", type=Path, help="variables to lay over the environment")
    parser.add_argument(
        "--arch", type=_arch, help="narrow to one device, such as sm_90, h100 or cpu"
    )
    parser.add_argument("--engine", choices=routes.ENGINES, help="narrow to one engine")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _reason(route: routes.Route, selection: routes.Selection) -> str:
    if source := selection.named.get(route.name):
        return f"named in {source}" if source == envs.ROUTES.name else f"set by {source}"
    if route in selection.active:
        measured = route.measured_ahead or route.measured_ahead_if_invariant
        places = ", ".join(f"{engine} on {arch}" for engine, arch in measured)
        return f"picked by auto for {places}{'' if route.measured_ahead else ', if invariant'}"
    return selection.left_out.get(route.name, f"not in {envs.ROUTES.name}")


def _switches_of_installed_vllm() -> tuple[str, ...]:
    """Reads vLLM's variables as text, since importing it takes seconds."""
    path = packages.source_of("vllm.envs")
    source = path.read_bytes() if path else b""
    return tuple(switch.name for switch in envs.ROUTE_SWITCHES if switch.name.encode() in source)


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
        source = "the table, " + ("measured" if is_measured else "not measured")
        described.append(
            {
                "kernel": kernel,
                "tokens": tokens,
                "tile": str(tile),
                "shared_kib": tile.shared_bytes // 1024,
                "source": envs.TILE.name
                if tiles.forced_size(kernel, tokens, environment)
                else source,
            }
        )
    return described


def run(arguments: argparse.Namespace) -> int:
    profile = env_file.read(arguments.env_file) if arguments.env_file else env_file.Profile()
    environment = envs.overlay(profile.values)
    engines = [arguments.engine] if arguments.engine else routes.ENGINES
    invariant_mode = envs.vllm_invariant_mode(environment) if "vllm" in engines else None
    own_switches = _switches_of_installed_vllm() if "vllm" in engines else ()
    target = routes.Target(arguments.engine, arguments.arch, invariant_mode, own_switches)
    selection = routes.select(target, environment)
    warnings = [*profile.warnings, *selection.warnings] + [
        f"{envs.PLUGIN_ALLOW_LISTS[engine]} does not list kernel_routes, so {engine} will not "
        "load the plugin."
        for engine in engines
        if selection.active and not envs.allows_plugin(engine, environment)
    ]
    described = [
        {
            "name": route.name,
            "active": route in selection.active,
            "reason": _reason(route, selection),
            "slots": route.slots,
            "contract": route.contract,
            "preferred_as": route.preferred_as,
        }
        for route in routes.ROUTES
    ]
    chosen = _tiles(arguments.arch, environment, selection.tiled_kernels or envs.TILED_KERNELS)
    if arguments.json:
        active = [route.name for route in selection.active]
        summary = {"active": active, "routes": described, "tiles": chosen, "warnings": warnings}
        print(json.dumps(summary, indent=2))
        return 0
    rows = [
        (r["name"], "on" if r["active"] else "off", r["contract"], r["reason"]) for r in described
    ]
    print(text.table([("route", "state", "contract", "why"), *rows]))
    if chosen:
        heading = ("kernel", "tokens up to", "rows x tokens x stages", "shared KiB", "from")
        print(f"\n{text.table([heading, *(list(tile.values()) for tile in chosen)])}")
    if selection.active:
        print("\nThe loaded model narrows this; the server logs the result after warm-up.")
    for warning in warnings:
        print(f"warning: {text.printable(warning)}")
    return 0
