"""One prefill step inside an engine, with routes and without: the GPU's time and the host's.

    python benchmarks/prefill.py vllm --shape Llama-3.1-8B
    python benchmarks/prefill.py sglang --shape Qwen3-14B --routes auto on-policy --kernels 600 3000
    python benchmarks/prefill.py vllm --shape Qwen3-30B-A3B --layers 16

The GPU's time is that in which any kernel runs, by torch's profiler. The host's is that until the
worker has launched the step, and includes any wait for the GPU. The first token is timed by the
client, on a prompt of token ids. The servers share the GPU and take turns, so a large model may
need fewer --layers. The vocabulary shrinks with them, so that the LM head keeps its share of the
step. Run it as serving.py.
"""

import argparse
import contextlib
import json
import math
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from serving import NO_PREFIX_CACHE, STOCK, kv_cache_of, layers_run
from shapes import SHAPES
from whole_model import random_prompts, setting

from engine_harness import seeded_weights, step_timer
from engine_harness.http_server import HttpServer
from kernel_routes import text

LENGTHS = (128, 200, 256, 384, 512, 600, 777, 1024, 1201, 1500, 2048, 2500, 3000, 4096, 6001, 8192)
_STEP_TOKENS = {"vllm": "max_num_batched_tokens", "sglang": "chunked_prefill_size"}
_SPARE_TOKENS = 1024  # In the KV cache, beyond the longest prompt.
_LISTED_KERNELS = 12
_NAME_LENGTH = 70
_VOCABULARY_STEP = 1024
_IDLE_SECONDS = 0.02  # A server that overlaps its steps may run one more after it has answered.
_FIGURES = {"gpu": "GPU", "host": "host", "first_token": "first token"}


class Step(NamedTuple):
    """Milliseconds."""

    figures: dict[str, float]
    kernels: dict[str, float]


Results = dict[int, dict[str, Step]]  # By length and server.


class TimedServer(NamedTuple):
    server: HttpServer
    model: Path
    folder: Path  # The step timer's.

    def prefill(self, tokens: int) -> float:
        """Milliseconds to the first token."""
        request = {"model": str(self.model), "prompt": random_prompts(1, tokens)[0]}
        time.sleep(_IDLE_SECONDS)
        started = time.perf_counter()
        self.server.post("/v1/completions", request | {"max_tokens": 1, "temperature": 0})
        return 1000 * (time.perf_counter() - started)

    def _timed(self, tokens: int, clock: step_timer.Clock) -> dict[str, float]:
        step_timer.ask(self.folder, clock)
        self.prefill(tokens)
        return {name: time / 1000 for name, time in step_timer.answer(self.folder, tokens).items()}

    def host_time(self, tokens: int) -> float:
        return self._timed(tokens, "host")[step_timer.HOST]

    def kernel_times(self, tokens: int) -> dict[str, float]:
        return self._timed(tokens, "gpu")


@contextlib.contextmanager
def timed_server(
    engine: str, model: Path, routes: str, arguments: Mapping[str, Any]
) -> Iterator[TimedServer]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"HARNESS_SEEDED_WEIGHTS": "1", "HARNESS_STEP_TIMER": folder}
        with HttpServer(
            engine, model, routes, gpu=True, is_small=False, variables=variables, **arguments
        ) as server:
            yield TimedServer(server, model, Path(folder))


def warm_up(servers: Mapping[str, TimedServer], lengths: list[int]) -> None:
    """Each length has plans of its own to prepare."""
    for each in servers.values():
        each.server.wait()
        for tokens in lengths:
            each.prefill(tokens)


def measure(servers: Mapping[str, TimedServer], options: argparse.Namespace) -> Results:
    """The profiler comes last, since it leaves every later launch slower."""
    results = {tokens: {name: Step({}, {}) for name in servers} for tokens in options.lengths}

    def in_turns(timer: Callable[[TimedServer, int], Any]) -> Iterator[tuple[Step, list[Any]]]:
        for tokens, steps in results.items():
            found: dict[str, list[Any]] = {name: [] for name in servers}
            for _ in range(options.turns):
                for name, server in servers.items():
                    found[name].append(timer(server, tokens))
            yield from zip(steps.values(), found.values(), strict=True)

    for figure, timer in (("first_token", TimedServer.prefill), ("host", TimedServer.host_time)):
        if figure in options.figures:
            for step, times in in_turns(timer):
                step.figures[figure] = statistics.median(times)
    if "gpu" in options.figures:
        for step, profiles in in_turns(TimedServer.kernel_times):
            profiles.sort(key=lambda each: sum(each.values()))
            step.kernels.update(profiles[len(profiles) // 2])
            step.figures["gpu"] = sum(step.kernels.values())
    return results


def summarize(results: Results, name: str, figures: list[str]) -> str:
    rows = [["tokens"]]
    for figure in figures:
        rows[0] += f"{_FIGURES[figure]}, {STOCK}", name
    for tokens, steps in results.items():
        row = [str(tokens)]
        for figure in figures:
            stock, ours = steps[STOCK].figures[figure], steps[name].figures[figure]
            row += f"{stock:.2f}", f"{ours:.2f} ({stock / ours:.3f}x)"
        rows.append(row)
    return text.table(rows)


def by_kernel(step: Step) -> str:
    longest = Counter(step.kernels).most_common(_LISTED_KERNELS)
    rest = step.figures["gpu"] - sum(time for _, time in longest)
    return text.table([[f"{t:7.2f}", k[:_NAME_LENGTH]] for k, t in (*longest, ("the rest", rest))])


def to_json(options: argparse.Namespace, results: Results) -> str:
    steps = {
        tokens: {name: step._asdict() for name, step in by_server.items()}
        for tokens, by_server in results.items()
    }
    record = {"setting": setting(options.engine), "shape": options.shape, "layers": options.layers}
    return json.dumps(record | {"turns": options.turns, "steps": steps}, indent=2) + "\n"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=sorted(NO_PREFIX_CACHE))
    parser.add_argument("--shape", choices=SHAPES, default="Llama-3.1-8B")
    parser.add_argument("--layers", type=int, metavar="N", help="in place of the shape's own")
    parser.add_argument("--routes", nargs="+", default=["auto"], help="off is a second stock")
    parser.add_argument("--lengths", nargs="+", type=int, default=list(LENGTHS), metavar="N")
    parser.add_argument(
        "--kernels", nargs="+", type=int, default=[], metavar="N", help="list them at these lengths"
    )
    parser.add_argument("--figures", nargs="+", choices=_FIGURES, default=list(_FIGURES))
    parser.add_argument("--turns", type=int, default=5, help="the median of so many steps")
    parser.add_argument("--arguments", type=json.loads, default={}, help="for all, as JSON")
    parser.add_argument("--json", type=Path, metavar="FILE", help="every figure, by kernel")
    options = parser.parse_args()
    options.lengths = sorted({*options.lengths, *options.kernels})
    if options.layers is None:
        options.layers = SHAPES[options.shape]["num_hidden_layers"]
    if min(options.turns, options.layers, *options.lengths) < 1:
        parser.error("--turns, --layers and each length must be at least 1")
    if options.kernels and "gpu" not in options.figures:
        parser.error("--kernels needs gpu among the --figures")
    return options


def with_layers(shape: Mapping[str, Any], layers: int) -> dict[str, Any]:
    if layers == shape["num_hidden_layers"]:
        return dict(shape)
    words = shape["vocab_size"] * layers / shape["num_hidden_layers"]
    vocabulary = _VOCABULARY_STEP * math.ceil(words / _VOCABULARY_STEP)
    return {**shape, "num_hidden_layers": layers, "vocab_size": vocabulary}


def main() -> None:
    options = parse()
    engine = options.engine
    shape = with_layers(SHAPES[options.shape], options.layers)
    most_tokens = max(*options.lengths, *LENGTHS)
    arguments = {"load_format": "dummy", _STEP_TOKENS[engine]: most_tokens}
    arguments |= NO_PREFIX_CACHE[engine] | kv_cache_of(engine, shape, most_tokens + _SPARE_TOKENS)
    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (model / "config.json").write_text(json.dumps(shape))
        tokenizer = seeded_weights.write_tokenizer(model / "tokenizer", shape["vocab_size"])
        arguments["tokenizer" if engine == "vllm" else "tokenizer_path"] = tokenizer
        arguments |= options.arguments
        servers = {}
        for name, routes in ({STOCK: "off"} | {each: each for each in options.routes}).items():
            servers[name] = stack.enter_context(timed_server(engine, model, routes, arguments))
        warm_up(servers, options.lengths)
        results = measure(servers, options)
        logs = {name: each.server.log for name, each in servers.items()}
    if options.json:
        options.json.write_text(to_json(options, results))
    print(f"{setting(engine)}; {options.shape}, {options.layers} layers; milliseconds")
    for name in options.routes:
        print(f"\n{summarize(results, name, options.figures)}")
        for route, run in layers_run(logs[name]).items():
            print(f"{route}: {run} layers ran")
    for tokens in options.kernels:
        for name, step in results[tokens].items():
            print(f"\n{name}, {tokens} tokens\n{by_kernel(step)}")


if __name__ == "__main__":
    main()
