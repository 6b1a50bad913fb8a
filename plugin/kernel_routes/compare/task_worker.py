"""lm-eval's process. It trades lines of JSON with tasks.py: prompts for texts, then scores."""

import json
import math
import numbers
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernel_routes import text
from kernel_routes.compare.scores import TaskRun
from kernel_routes.errors import ConfigError

Send = Callable[[dict[str, Any]], None]


def _needs_flag(name: str) -> ConfigError:
    return ConfigError(f"{name} executes code that the model writes. Pass --allow-code to run it.")


def _load(names: list[str], allow_code: bool) -> Any:
    files = [name for name in names if name.endswith((".yaml", ".yml"))]
    for name in files:
        if not Path(name).is_file():
            raise ConfigError(f"There is no task file {name}.")

    from lm_eval.tasks import TaskManager

    registered = [name for name in names if name not in files]
    # Indexing lm-eval's own tasks takes seconds. A file of a group may name them.
    has_group = any(re.search(rb"^group:", Path(name).read_bytes(), re.M) for name in files)
    manager = TaskManager(include_defaults=bool(registered) or has_group)
    for name in registered:
        if name not in manager.task_index:
            hint = text.suggestion(name, manager.all_tasks)
            hint = hint if len(hint) < 200 else "`lm-eval ls tasks` lists them."
            raise ConfigError(f"lm-eval has no task {name!r}. {hint}")
        # Before loading, at which HumanEval already tries its executor.
        if (manager.task_index[name].cfg or {}).get("unsafe_code") and not allow_code:
            raise _needs_flag(name)
    loaded = manager.load(names)
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not allow_code:
            raise _needs_flag(name)
        if task.OUTPUT_TYPE != "generate_until":
            raise ConfigError(f"{name} is a {task.OUTPUT_TYPE} task; only generate_until ones run.")
    return loaded


class _Relay:
    """As much of an lm-eval model as generation tasks use."""

    rank, world_size = 0, 1

    def __init__(self, send: Send) -> None:
        self._send = send

    def generate_until(self, instances: list[Any]) -> Any:
        from lm_eval.models.utils import normalize_gen_kwargs

        requests = []
        for prompt, options in (instance.args for instance in instances):
            options = normalize_gen_kwargs(options)
            requests.append((prompt, options["max_gen_toks"], [*filter(None, options["until"])]))
        self._send({"requests": requests})
        return json.loads(sys.stdin.readline())


def _scores(loaded: Any, samples: dict[str, list[dict[str, Any]]]) -> TaskRun:
    scores: TaskRun = {}
    for name, task in loaded["tasks"].items():
        found: dict[tuple[str, str], list[Any]] = {}
        for sample in samples[name]:
            for metric in sample["metrics"]:
                found.setdefault((metric, sample["filter"]), []).append(sample[metric])
        numeric: TaskRun = {
            f"{name} {metric} {answer_filter}".removesuffix(" none"): {
                "higher_is_better": task.higher_is_better().get(metric) is not False,
                "documents": list(map(float, values)),
            }
            for (metric, answer_filter), values in found.items()
            if all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values)
        }
        if not numeric:
            raise ConfigError(f"{name} has no metric that gives each document a number.")
        scores |= numeric
    return scores


def _serve(send: Send, names: list[str], limit: int | None, allow_code: bool) -> None:
    loaded = _load(names, allow_code)

    from lm_eval.evaluator import evaluate

    send({"loaded": True})
    while sys.stdin.readline():
        for task in loaded["tasks"].values():
            task.set_fewshot_seed(0)  # Every run gets the same examples.
        results = evaluate(
            lm=_Relay(send),
            task_dict=loaded,
            limit=limit,
            bootstrap_iters=0,
            confirm_run_unsafe_code=allow_code,
        )
        send({"scores": _scores(loaded, results["samples"])})


def main() -> None:
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # Whatever a task prints goes to the log.

        def send(message: dict[str, Any]) -> None:
            print(json.dumps(message), file=channel, flush=True)

        try:
            _serve(send, **json.loads(sys.argv[1]))
        except ConfigError as error:
            send({"error": str(error)})
        except Exception as error:
            send({"error": f"lm-eval failed with {type(error).__name__}: {error}"})


if __name__ == "__main__":
    main()
