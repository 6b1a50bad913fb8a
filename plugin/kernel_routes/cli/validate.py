"""Validate kernels in the FlashInfer Trace format. Validating a folder runs its code."""

import argparse
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from kernel_routes import envs, text
from kernel_routes.errors import ConfigError

_LEAST_REPEATS = 3  # One to compile, and two to find unwritten elements.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "References and solutions run with your rights, in no sandbox: validate only folders that "
        "you trust. Exits 1 if a solution fails or none could run, and 2 on a malformed folder."
    )
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="FOLDER", help="by default, the shipped suite")
    for kind in ("definition", "solution"):
        add(
            f"--{kind}",
            action="append",
            default=[],
            metavar="NAME",
            help=f"only this {kind}; may be repeated, and may hold * and ?",
        )
    add("--device", choices=("cpu", "cuda"), help="by default, cuda if there is a GPU")
    add(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="solutions to check at once; they are timed one at a time (default: 1)",
    )
    add(
        "--repeats",
        type=int,
        default=_LEAST_REPEATS,
        metavar="N",
        help="runs of each workload (default and least: %(default)s)",
    )
    add(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="for one workload, with any import and compiling (default: %(default)s)",
    )
    add(
        "--output",
        type=Path,
        metavar="DIR",
        help="for the results (default: a new folder in ./kernel-routes-results)",
    )
    add("--keep-suite", action="store_true", help="write the shipped suite into the output too")
    add("--json", action="store_true", help="print the summary as JSON")


def _one_line(message: str) -> str:
    return " ".join(message.split())[:300]


def _remarks(solution: dict[str, Any]) -> list[str]:
    remarks = []
    if solution["cause"]:
        where = ", ".join(filter(None, (solution["workload"], solution["stage"])))
        cause = f"{solution['cause']} ({where})" if where else solution["cause"]
        remarks.append(f"{cause}: {solution['message']}")
    if solution["diagnostic_message"]:
        remarks.append(f"diagnostic: {solution['diagnostic_message']}")
    # One note of each kind is enough here. The summary has them all.
    remarks += {note.partition(":")[0]: note for note in solution["notes"]}.values()
    return [f"{solution['solution']}: {_one_line(remark)}" for remark in remarks]


def _print(summary: dict[str, Any]) -> None:
    arch = summary["hardware"]["arch"]
    heading = ("definition", "solution", f"on {arch}", "workloads", "diagnostic")
    rows: list[tuple[str, ...]] = [(*heading, "eager us", "graph us", "")]
    for solution in summary["solutions"]:
        preferred = summary["preferred"][solution["definition"]][arch]["solution"]
        eager, graph = solution["eager_us"], solution["graph_us"]
        rows.append(
            (
                solution["definition"],
                solution["solution"],
                solution["status"].replace("failed", "FAILED").replace("_", " "),
                f"{solution['workloads_passed']}/{solution['workloads']}",
                solution["diagnostic"] or "",
                f"{eager:.1f}" if eager else "",
                f"{graph:.1f}" if graph else "",
                "preferred" if preferred == solution["solution"] else "",
            )
        )
    print(text.table(rows), end="\n\n")
    for solution in summary["solutions"]:
        for remark in _remarks(solution):
            print(text.printable(remark))
    if unsolved := summary["definitions_without_solutions"]:
        print(f"No solutions for: {text.printable(text.listing(unsolved))}")
    counts = ", ".join(
        f"{n} {name.replace('_', ' ')}" for name, n in summary["counts"].items() if n
    )
    print(f"{counts}. The results are in {summary['output']}")


def run(arguments: argparse.Namespace) -> int:
    envs.validate()
    if arguments.jobs < 1:
        raise ConfigError("--jobs must be 1 or more.")
    if arguments.repeats < _LEAST_REPEATS:
        raise ConfigError(f"--repeats must be {_LEAST_REPEATS} or more.")
    if not 0 < arguments.timeout < math.inf:
        raise ConfigError("--timeout must be a positive number of seconds.")
    if arguments.keep_suite and arguments.folder is not None:
        raise ConfigError("--keep-suite is for the shipped suite, and takes no FOLDER.")
    from kernel_routes.validate.trace.workers import start_server

    started = time.monotonic()
    start_server()  # It imports torch while this process does.
    from kernel_routes.validate.trace.validation import validate

    summary = validate(
        arguments.folder,
        output=arguments.output,
        keep_suite=arguments.keep_suite,
        definitions=arguments.definition,
        solutions=arguments.solution,
        device=arguments.device,
        jobs=arguments.jobs,
        repeats=arguments.repeats,
        timeout=arguments.timeout,
        progress=lambda step: print(
            f"{time.monotonic() - started:6.1f} s  {text.printable(step)}", file=sys.stderr
        ),
    )
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        _print(summary)
    return 0 if summary["passed"] else 1
