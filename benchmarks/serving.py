"""A whole model's shape under the engine's own benchmark client, with routes and without.

    python benchmarks/serving.py vllm --json vllm.json
    python benchmarks/serving.py vllm --shape Llama-3.1-8B --fp8 --measure token first-token loads

Run it in the engine's environment, with this project and harness/ installed; SGLang's client also
needs `datasets`. The servers take the whole GPU in turns, so nothing else may use it meanwhile.
"""

import argparse
import contextlib
import fcntl
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from memory import KV_TOKENS
from serving_clients import Client, Load
from shapes import SHAPES
from whole_model import random_prompts, setting

from engine_harness import agreement, seeded_weights
from engine_harness.http_server import HttpServer
from kernel_routes import text


class Sweep(NamedTuple):
    title: str
    figure: str  # Among the client's results.
    loads: tuple[Load, ...]

    def gain(self, stock: float, other: float) -> float:
        return stock / other if self.figure.endswith("_ms") else other / stock


SWEEPS = {
    "token": Sweep(
        "ms a token", "median_itl_ms", tuple(Load(n, 2 * n, 64, 128) for n in (1, 8, 32))
    ),
    "first-token": Sweep(
        "ms to the first token",
        "median_ttft_ms",
        tuple(Load(1, 7, length, 1) for length in (128, 512, 600, 1024, 2048, 4096, 8192)),
    ),
    "loads": Sweep(
        "tokens a second",
        "output_throughput",
        (
            Load(1, 3, 1024, 128),
            Load(16, 32, 1024, 128),
            Load(64, 128, 768, 128),
            Load(256, 512, 128, 128),
        ),
    ),
    # More than a stock Qwen3-30B-A3B's KV cache holds in 80 GB.
    "full-cache": Sweep("tokens a second", "output_throughput", (Load(128, 128, 2048, 256),)),
}
NO_PREFIX_CACHE = {
    "vllm": {"no_enable_prefix_caching": True},
    "sglang": {"disable_radix_cache": True},
}


@contextlib.contextmanager
def waiting_server(
    engine: str, model: Path, routes: str, arguments: dict[str, Any]
) -> Iterator[Callable[[], HttpServer]]:
    """It imports the engine now. It takes the GPU when it is called for, and gives it back last."""
    arguments = {"load_format": "dummy", **NO_PREFIX_CACHE[engine], **arguments}
    with tempfile.NamedTemporaryFile() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        variables = {"HARNESS_GPU_TURN": turn.name}
        if "quantization" not in arguments:  # Such a server keeps the engine's dummy values.
            variables["HARNESS_SEEDED_WEIGHTS"] = "1"
        with HttpServer(
            engine, model, routes, gpu=True, is_small=False, variables=variables, **arguments
        ) as server:

            def call_for() -> HttpServer:
                fcntl.flock(turn, fcntl.LOCK_UN)
                server.wait()
                return server

            yield call_for
        fcntl.flock(turn, fcntl.LOCK_EX)  # Its worker holds this until it has ended.


def log_probabilities(server: HttpServer, model: Path, prompts: list[list[int]]) -> agreement.Run:
    request = {"prompt": prompts, "max_tokens": 4, "temperature": 0, "logprobs": 5}
    reply = server.post("/v1/completions", request | {"model": str(model), "ignore_eos": True})
    return [
        [  # The chosen token goes first: of two that tie, it need not be listed first.
            {int(word.strip()[1:]): step[word] for word in (chosen, *step) if word in step}
            for chosen, step in zip(found["tokens"], found["top_logprobs"], strict=True)
        ]
        for found in (choice["logprobs"] for choice in reply["choices"])
    ]


def measure(
    engine: str, server: HttpServer, model: Path, client: Client, sweeps: list[Sweep]
) -> dict[str, Any]:
    found: dict[str, Any] = {
        "backend": ", ".join(set(re.findall(seeded_weights.BACKEND, server.log))),
        "kv_tokens": int(re.search(KV_TOKENS[engine], server.log)[1].replace(",", "")),
    }
    print(" ", found, flush=True)
    # These also compile the kernels that long prefills take.
    batches = [random_prompts(count, 700) for count in (1, 2, 3, 5, 12)]
    found["run"] = [row for prompts in batches for row in log_probabilities(server, model, prompts)]
    for load in (load for sweep in sweeps for load in sweep.loads):
        found[str(load)] = result = client.measure(server.url, load)
        print(f"  {load}:", ", ".join(f"{k} {v:.2f}" for k, v in result.items()), flush=True)
    return found | {"log": server.log}


def summarize(results: dict[str, dict[str, Any]], sweeps: list[Sweep]) -> str:
    stock, routed = results["stock"], results["routed"]
    others = {name: found for name, found in results.items() if found is not stock}
    rows = [["", f"stock, with {stock['backend']} experts", *others]]
    for sweep, load in ((each, str(load)) for each in sweeps for load in each.loads):
        base, *rest = (found[load][sweep.figure] for found in (stock, *others.values()))
        gains = (f"{value:.2f} ({sweep.gain(base, value):.2f}x)" for value in rest)
        rows.append([f"{sweep.title}, {load}", f"{base:.2f}", *gains])
    base, *rest = (found["kv_tokens"] for found in (stock, *others.values()))
    rows.append(["tokens in the KV cache", str(base), *(f"{n} ({n / base:.2f}x)" for n in rest)])
    layers_run = dict(re.findall(r"(\S+)  +(\d+ of \d+)  ", routed["log"]))  # The last report's.
    lines = [
        text.table(rows),
        f"Log-probabilities against stock: {agreement.compare(stock['run'], routed['run'])}",
        *(f"{route}: {run} layers ran" for route, run in layers_run.items()),
        *set(re.findall(r"routes serve [\d.]+% of the weight bytes", routed["log"])),
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=sorted(NO_PREFIX_CACHE))
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-30B-A3B")
    parser.add_argument("--routes", default="auto", help="the value of KERNEL_ROUTES")
    parser.add_argument("--measure", nargs="+", choices=SWEEPS, default=["loads", "full-cache"])
    parser.add_argument("--fp8", action="store_true", help="add stock FP8, which is lossy")
    parser.add_argument("--arguments", type=json.loads, default={}, help="for all, as JSON")
    parser.add_argument("--json", type=Path, metavar="FILE", help="the results and the logs")
    options = parser.parse_args()
    if options.fp8 and "num_experts" in SHAPES[options.shape]:
        parser.error("--fp8 needs a dense shape: dummy weights send all tokens to a few experts")
    engine, sweeps, results = options.engine, [SWEEPS[name] for name in options.measure], {}
    sides = {"routed": (options.routes, {}), "stock": ("off", {})}
    sides |= {"stock FP8": ("off", {"quantization": "fp8"})} if options.fp8 else {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, servers = seeded_weights.write_config(folder, SHAPES[options.shape]), {}
        for name, (routes, arguments) in sides.items():
            own = stack.enter_context(contextlib.ExitStack())
            waiting = waiting_server(engine, model, routes, options.arguments | arguments)
            servers[name] = own, own.enter_context(waiting)
        client = Client(engine, model)
        for name, (own, call_for) in servers.items():
            print(name, flush=True)
            with own:
                results[name] = measure(engine, call_for(), model, client, sweeps)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    print(setting(engine), summarize(results, sweeps), sep="\n")


if __name__ == "__main__":
    main()
