"""Time routes beside the stock kernels and the memory floor. Needs a GPU."""

import argparse
import atexit
import dataclasses
import importlib.util
import itertools
import json
import re
from pathlib import Path

from kernel_routes import __version__, envs, selection
from kernel_routes.cli import tune
from kernel_routes.cli.bench_report import plot, summarize
from kernel_routes.errors import ConfigError, RouteError

_GRID_ROWS = (256, 1024, 2048, 2560, 4096, 5120, 7168, 10240, 12800, 49152)
_GRID_COLUMNS = (128, 576, 1024, 2048, 4096, 14336)


def _count(value: str) -> int:
    if not value.isdecimal() or int(value) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {value!r}")
    return int(value)


def _shape(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)x(\d+)", value.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"expected ROWSxCOLUMNS, such as 4096x4096, not {value!r}")
    return _count(match[1]), _count(match[2])


def _new_file(value: str) -> Path:
    path = Path(value)
    if not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{value!r} is not a file in a folder that exists")
    return path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("route", nargs="?", metavar="ROUTE", help="default: every route")
    parser.add_argument("--tokens", type=_count, nargs="+", default=[], help="batch sizes")
    parser.add_argument("--shapes", type=_shape, nargs="+", default=[], help="such as 4096x4096")
    parser.add_argument("--grid", action="store_true", help="add a grid of 60 weight shapes")
    parser.add_argument("--tune", action="store_true", help="find the best tiles for this GPU")
    parser.add_argument("--json", type=_new_file, metavar="FILE", help="write the timings")
    parser.add_argument("--plot", type=_new_file, metavar="FILE", help="draw them (matplotlib)")


def _init_process_group(local_rank: int) -> None:
    import torch

    if local_rank >= torch.cuda.device_count():
        raise RouteError(f"Local rank {local_rank} has no GPU, and NCCL needs one for each rank.")
    torch.cuda.set_device(local_rank)
    torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", local_rank))
    atexit.register(torch.distributed.destroy_process_group)


def _choose_routes(arguments: argparse.Namespace) -> list[selection.Route]:
    families = selection.families()
    if arguments.route:
        name = selection.normal(arguments.route)
        return [families.get(name) or selection.find(name, others=list(families))]
    if arguments.shapes or arguments.grid:  # These mean nothing to the model-specific routes.
        return [selection.find("packed-linear")]
    return list(families.values())


def run(arguments: argparse.Namespace) -> int:
    envs.validate()
    if arguments.tune and (arguments.route or arguments.shapes or arguments.grid or arguments.plot):
        raise ConfigError("--tune covers every kernel, and takes only --tokens and --json.")
    chosen = _choose_routes(arguments)
    if builds_on := chosen[0].builds_on:
        raise ConfigError(f"{chosen[0].name} has no kernel of its own. Time {builds_on} instead.")
    local_rank = envs.torchrun_local_rank()
    if local_rank is not None and chosen != [selection.find("gather")]:
        raise ConfigError("Only `bench gather` runs under torchrun.")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")
    import torch
    from tqdm import tqdm

    from kernel_routes.cuda.device import arch_name

    if not torch.cuda.is_available():
        raise RouteError("bench needs a CUDA GPU, and torch sees none. `check` runs without one.")
    if arguments.tune:
        return tune.run(arguments.tokens, arguments.json)
    if local_rank is not None:
        _init_process_group(local_rank)
    is_reporting = local_rank is None or torch.distributed.get_rank() == 0
    target = selection.Target(arch=arch_name(torch.device("cuda")))
    shapes = list(arguments.shapes)
    if arguments.grid:
        shapes += itertools.product(_GRID_ROWS, _GRID_COLUMNS)
    setting = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    results = {}
    for route in chosen:
        if reason := selection.unsupported_reason(route, target):
            if len(chosen) == 1:
                raise RouteError(f"{route.name} cannot run: {reason}.")
            print(f"{route.name} is left out: {reason}.")
            continue
        module = route.load("check")
        cases = module.bench(route.name, shapes, arguments.tokens)
        if not is_reporting:
            list(cases)  # This rank only takes part in the collectives.
            return 0
        results[route.name] = list(tqdm(cases, desc=route.name, disable=None))
        print(f"{route.name} on {setting}: microseconds, with / without PDL overlap")
        print(summarize(results[route.name]))

    if arguments.json:
        rows = [{"route": r, **dataclasses.asdict(t)} for r in results for t in results[r]]
        summary = {"version": __version__, "setting": setting, "results": rows}
        arguments.json.write_text(json.dumps(summary, indent=2) + "\n")
    if arguments.plot:
        plot(results, setting, arguments.plot)
    return 0
