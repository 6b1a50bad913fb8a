"""A whole model's shape under the engine's own benchmark client, with routes and without.

    python benchmarks/serving.py vllm --json vllm.json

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
from typing import Any

from memory import KV_TOKENS
from serving_clients import Client, Load
from whole_model import random_prompts, setting

from engine_harness import agreement, checkpoints, seeded_weights
from engine_harness.http_server import HttpServer
from kernel_routes import text

SHAPES = {"Qwen3-30B-A3B": checkpoints.QWEN3_30B_A3B, "Qwen3-4B": checkpoints.QWEN3_4B}
_SERVED = {"dtype": "bfloat16", "max_position_embeddings": 8192, "tie_word_embeddings": False}
LOADS = (
    Load(1, 3, 1024, 128),
    Load(16, 32, 1024, 128),
    Load(64, 128, 768, 128),
    Load(256, 512, 128, 128),
    Load(128, 128, 2048, 256),  # More than a stock server's KV cache holds in 80 GB.
)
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
        variables = {"HARNESS_GPU_TURN": turn.name, "HARNESS_SEEDED_WEIGHTS": "1"}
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
        [
            {int(word.strip()[1:]): step[word] for word in sorted(step, key=step.get, reverse=True)}
            for step in choice["logprobs"]["top_logprobs"]
        ]
        for choice in reply["choices"]
    ]


def measure(engine: str, server: HttpServer, model: Path, client: Client) -> dict[str, Any]:
    found: dict[str, Any] = {
        "backend": re.search(seeded_weights.BACKEND, server.log)[1],
        "kv_tokens": int(re.search(KV_TOKENS[engine], server.log)[1].replace(",", "")),
    }
    print(" ", found, flush=True)
    # These also compile the kernels that long prefills take.
    batches = [random_prompts(count, 700) for count in (1, 2, 3, 5, 12)]
    found["run"] = [row for prompts in batches for row in log_probabilities(server, model, prompts)]
    for load in LOADS:
        found[str(load)] = result = client.measure(server.url, load)
        print(f"  {load}:", ", ".join(f"{k} {v:.2f}" for k, v in result.items()), flush=True)
    return found | {"log": server.log}


def summarize(stock: dict[str, Any], routed: dict[str, Any]) -> str:
    figures = {
        f"tokens a second, {load}": [each[load]["output_throughput"] for each in (stock, routed)]
        for load in map(str, LOADS)
    }
    figures["tokens in the KV cache"] = [stock["kv_tokens"], routed["kv_tokens"]]
    rows = [(name, f"{a:.0f}", f"{b:.0f}", f"{b / a:.2f}") for name, (a, b) in figures.items()]
    layers_run = dict(re.findall(r"(\S+)  +(\d+ of \d+)  ", routed["log"]))  # The last report's.
    lines = [
        text.table([("", f"stock, with {stock['backend']} experts", "routed", "ratio"), *rows]),
        f"Log-probabilities against stock: {agreement.compare(stock['run'], routed['run'])}",
        *(f"{route}: {run} layers ran" for route, run in layers_run.items()),
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=sorted(NO_PREFIX_CACHE))
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-30B-A3B")
    parser.add_argument("--routes", default="auto", help="the value of KERNEL_ROUTES")
    parser.add_argument("--arguments", type=json.loads, default={}, help="for both, as JSON")
    parser.add_argument("--json", type=Path, metavar="FILE", help="the results and the logs")
    options = parser.parse_args()
    engine, results = options.engine, {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = seeded_weights.write_config(folder, _SERVED | SHAPES[options.shape])
        servers = {}
        for name, routes in (("routed", options.routes), ("stock", "off")):
            own = stack.enter_context(contextlib.ExitStack())
            waiting = waiting_server(engine, model, routes, options.arguments)
            servers[name] = own, own.enter_context(waiting)
        client = Client(engine, model)
        for name, (own, call_for) in servers.items():
            print(name, flush=True)
            with own:
                results[name] = measure(engine, call_for(), model, client)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    print(setting(engine), summarize(results["stock"], results["routed"]), sep="\n")


if __name__ == "__main__":
    main()
