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


def _join_torchrun(local_rank: int) -> bool:
    """Says whether this rank is the one that reports."""
    import torch

    if local_rank >= torch.cuda.device_count():
        raise RouteError(f"Local rank {local_rank} has no GPU, and NCCL needs one for each rank.")
    torch.cuda.set_device(local_rank)
    torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", local_rank))
    atexit.register(torch.distributed.destroy_process_group)
    return torch.distributed.get_rank() == 0


def run(arguments: argparse.Namespace) -> int:
    envs.validate()
    if arguments.tune and (arguments.route or arguments.shapes or arguments.grid or arguments.plot):
        raise ConfigError("--tune covers every kernel, and takes only --tokens and --json.")
    families = selection.families()
    if arguments.route:
        name = selection.normal(arguments.route)
        chosen = [families.get(name) or selection.find(name, others=list(families))]
    else:  # Weight shapes mean nothing to the model-specific routes.
        has_shapes = arguments.shapes or arguments.grid
        chosen = [selection.find("packed-linear")] if has_shapes else list(families.values())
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
    reports = local_rank is None or _join_torchrun(local_rank)
    target = selection.Target(arch=arch_name(torch.device("cuda")))
    grid = itertools.product(_GRID_ROWS, _GRID_COLUMNS) if arguments.grid else ()
    shapes = [*arguments.shapes, *grid]
    setting = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    results = {}
    for route in chosen:
        if unsupported_reason := selection.unsupported_reason(route, target):
            if len(chosen) == 1:
                raise RouteError(f"{route.name} cannot run: {unsupported_reason}.")
            print(f"{route.name} is left out: {unsupported_reason}.")
            continue
        module = route.load("check")
        cases = module.bench(route.name, shapes, arguments.tokens)
        if not reports:
            list(cases)
            return 0
        results[route.name] = timings = list(tqdm(cases, desc=route.name, disable=None))
        print(f"{route.name} on {setting}: microseconds, chained / spaced\n{summarize(timings)}")

    if arguments.json:
        rows = [{"route": r, **dataclasses.asdict(t)} for r in results for t in results[r]]
        summary = {"version": __version__, "setting": setting, "results": rows}
        arguments.json.write_text(json.dumps(summary, indent=2) + "\n")
    if arguments.plot:
        plot(results, setting, arguments.plot)
    return 0
