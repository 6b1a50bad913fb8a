"""Compare a candidate server with a baseline. Exits 0 to admit, 1 to reject, 2 if undecided."""

import argparse
import dataclasses
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernel_routes import envs
from kernel_routes.compare import gate, prompt_file, prompts, report
from kernel_routes.compare.results import BASELINE, CANDIDATE, Results, new_file
from kernel_routes.compare.server import Server
from kernel_routes.compare.verdict import Outcome, Verdict
from kernel_routes.errors import ConfigError, KernelRoutesError

_NUMBERS = (
    ("max_tokens", 32, "tokens to generate for each prompt"),
    ("concurrency", 4, "requests in flight"),
    ("timeout", 300.0, "seconds to wait for a whole reply"),
    ("repeats", 3, "runs of the tasks on each server"),
    ("margin", 0.05, "the loss of score that a task's interval must rule out"),
)
_LARGEST_NUMBER = 1e9


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("baseline", metavar="BASELINE_URL", help="the server that you trust")
    add("candidate", metavar="CANDIDATE_URL", help="the server to judge")
    add("--prompts", type=Path, metavar="F", help="a text, JSON, JSON Lines or CSV file")
    add("--prompt-fields", metavar="LIST", help="the fields or columns that make up a prompt")
    add("--exact", action="store_true", help="demand equal tokens and log-probabilities")
    add(
        "--tolerance",
        type=float,
        metavar="N",
        help="allow this mean log-probability gap (default: judge by the measured noise)",
    )
    add("--model", metavar="NAME", help="the model to ask for (default: the first listed)")
    add("--candidate-model", metavar="NAME", help="the candidate's, if it has another name")
    add("--tasks", metavar="LIST", help="lm-eval task names or YAML files, with commas between")
    add("--limit", type=int, metavar="N", help="documents from each task (default: all)")
    add("--allow-code", action="store_true", help="let tasks execute code that the model writes")
    for name, default, text in _NUMBERS:
        text = f"{text} (default: {default:g})"
        add(_flag(name), type=type(default), default=default, metavar="N", help=text)
    add("--output", type=Path, metavar="F", help="a new file for the results")
    add("--json", action="store_true", help="print JSON")


def _names(listed: str | None) -> list[str]:
    return [name.strip() for name in (listed or "").split(",") if name.strip()]


def _settings(arguments: argparse.Namespace) -> gate.Settings:
    for name in ("limit", "tolerance", *(name for name, _, _ in _NUMBERS)):
        value = getattr(arguments, name)
        if value is not None and not 0 < value <= _LARGEST_NUMBER:
            raise ConfigError(f"{_flag(name)} must be above 0, and at most {_LARGEST_NUMBER:g}.")
    if arguments.prompt_fields and not arguments.prompts:
        raise ConfigError("--prompt-fields needs a file, given with --prompts.")
    tasks = _names(arguments.tasks)
    if not tasks and (arguments.tasks is not None or arguments.limit or arguments.allow_code):
        raise ConfigError("Name at least one task with --tasks, such as gsm8k.")
    values: dict[str, Any] = vars(arguments) | {"tasks": list(dict.fromkeys(tasks))}
    return gate.Settings(**{f.name: values[f.name] for f in dataclasses.fields(gate.Settings)})


def _decide(results: Results, settings: gate.Settings, chosen: Sequence[prompts.Prompt]) -> Verdict:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return gate.decide(results, settings, chosen)
    except KeyboardInterrupt:
        return Verdict(Outcome.UNDECIDED, "The comparison was interrupted.")
    except (KernelRoutesError, OSError) as error:
        return Verdict(Outcome.UNDECIDED, str(error))
    except Exception as error:  # Python's own exit status, 1, would read as a rejection.
        return Verdict(Outcome.UNDECIDED, f"Unexpected {type(error).__name__}: {error}")
    finally:
        signal.signal(signal.SIGTERM, previous)


def run(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    fields = _names(arguments.prompt_fields)
    chosen = prompt_file.read(arguments.prompts, fields) if arguments.prompts else prompts.BUILT_IN
    servers = (
        Server(BASELINE, arguments.baseline, envs.api_key(BASELINE), arguments.timeout),
        Server(CANDIDATE, arguments.candidate, envs.api_key(CANDIDATE), arguments.timeout),
    )
    if servers[0].url == servers[1].url and not settings.candidate_model:
        print("kernel-routes: both URLs are the same, so this tests no route.", file=sys.stderr)
    recorded = dataclasses.asdict(settings) | {"prompts": str(arguments.prompts or "built-in")}
    results = Results(new_file(arguments.output), servers, recorded)
    results.verdict = _decide(results, settings, chosen)
    try:
        results.save()
    finally:
        summary = results.summary()
        shown = json.dumps(summary, indent=2) if arguments.json else report.render(summary)
        encoding = sys.stdout.encoding or "utf-8"  # A token may not be in the terminal's.
        print(shown.encode(encoding, "backslashreplace").decode(encoding))
    return int(results.verdict.outcome)
