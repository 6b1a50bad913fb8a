"""A whole model's shape under the engine's own benchmark client, with routes and without.

    python benchmarks/serving.py vllm --json vllm.json
    python benchmarks/serving.py vllm --shape Llama-3.1-8B --fp8 --measure token first-token loads
    python benchmarks/serving.py vllm --shape Qwen3-4B --kv-tokens 100000 --fp8-cache --measure long
    python benchmarks/serving.py vllm --shape Qwen3-0.6B --kv-tokens 9000 --turns 3 --measure token
    python benchmarks/serving.py vllm --shape OLMoE-1B-7B --kv-tokens 60000 --turns 3 --measure chat

Run it in the engine's environment, with this project and harness/ installed; SGLang's client also
needs `datasets`. Nothing else may use the GPU meanwhile. The servers take all of it, one after the
other; with --kv-tokens they share it, and take turns at each load, which evens out any drift.
chart.py draws the files that --json writes.
"""

import argparse
import contextlib
import fcntl
import importlib.metadata
import itertools
import json
import re
import statistics
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from memory import KV_TOKENS
from serving_clients import FIGURES, Client, Load
from serving_loads import SWEEPS, Sweep, gain
from shapes import SHAPES
from whole_model import random_prompts, setting

from engine_harness import agreement, seeded_weights
from engine_harness.http_server import HttpServer
from kernel_routes import __version__, text

NO_PREFIX_CACHE = {
    "vllm": {"no_enable_prefix_caching": True},
    "sglang": {"disable_radix_cache": True},
}
STOCK = "stock"
_VLLM_BLOCK_SIZE = 64  # Its default.
Results = dict[str, dict[str, Any]]  # By server.
Start = Callable[[], HttpServer]


def kv_cache_of(engine: str, shape: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """Arguments that hold a server to that many tokens, so that others fit beside it."""
    if engine == "sglang":
        return {"max_total_tokens": tokens, "mem_fraction_static": 0.95}
    token_bytes = 4 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]
    memory = {"kv_cache_memory_bytes": tokens * token_bytes, "gpu_memory_utilization": 0.02}
    if "linear_num_key_heads" not in shape and "sliding_window" not in shape:
        # Packed and FP8 tokens are smaller, so bytes alone would give those servers more.
        memory["block_size"] = _VLLM_BLOCK_SIZE
        memory["num_gpu_blocks_override"] = tokens // _VLLM_BLOCK_SIZE
    return memory | {"max_model_len": "auto"}  # It refuses a cache that is shorter than a context.


@contextlib.contextmanager
def waiting_server(
    engine: str, model: Path, routes: str, arguments: dict[str, Any]
) -> Iterator[Start]:
    """Imports the engine now. The server takes the GPU once the yielded function is called."""
    arguments = {"load_format": "dummy", **arguments}
    with tempfile.NamedTemporaryFile() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        variables = {"HARNESS_GPU_TURN": turn.name}
        if "quantization" not in arguments:  # Such a server keeps the engine's dummy values.
            variables["HARNESS_SEEDED_WEIGHTS"] = "1"
        if "deterministic-linear" in routes and engine == "vllm":  # It needs the invariant mode.
            variables["VLLM_BATCH_INVARIANT"] = "1"
        elif "deterministic-linear" in routes:
            arguments["enable_deterministic_inference"] = True
        with HttpServer(
            engine, model, routes, gpu=True, is_small=False, variables=variables, **arguments
        ) as server:

            def start() -> HttpServer:
                fcntl.flock(turn, fcntl.LOCK_UN)
                return server

            yield start
        fcntl.flock(turn, fcntl.LOCK_EX)  # Its worker holds this until it has ended.


def log_probabilities(server: HttpServer, model: Path, prompts: list[list[int]]) -> agreement.Run:
    request = {"prompt": prompts, "max_tokens": 4, "temperature": 0, "logprobs": 5}
    reply = server.post("/v1/completions", request | {"model": str(model), "ignore_eos": True})
    run = []
    for choice in reply["choices"]:
        found = choice["logprobs"]
        steps = []
        for chosen, top in zip(found["tokens"], found["top_logprobs"], strict=True):
            # The chosen token goes first: of two that tie, it need not be listed first.
            words = [word for word in (chosen, *top) if word in top]
            steps.append({int(word.strip()[1:]): top[word] for word in words})
        run.append(steps)
    return run


def describe(engine: str, server: HttpServer, model: Path) -> dict[str, Any]:
    server.wait()
    # These also compile the kernels that long prefills take.
    batches = [random_prompts(count, 700) for count in (1, 2, 3, 5, 12)]
    return {
        "backend": ", ".join(sorted(set(re.findall(seeded_weights.BACKEND, server.log)))),
        "kv_tokens": int(re.search(KV_TOKENS[engine], server.log)[1].replace(",", "")),
        "run": [row for prompts in batches for row in log_probabilities(server, model, prompts)],
    }


def measure(
    servers: Mapping[str, HttpServer], client: Client, load: Load, turns: int, results: Results
) -> None:
    rounds = []
    for turn in range(turns):
        seed = zlib.crc32(f"{load}, turn {turn}".encode()) >> 1
        rounds.append([client.measure(server.url, load, seed) for server in servers.values()])
    for name, runs in zip(servers, zip(*rounds, strict=True), strict=True):
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        results[name][str(load)] = medians | {"turns": runs}
        print(f"{name}, {load}:", *(f"{k} {v:.2f}" for k, v in medians.items()), flush=True)


def layers_run(log: str) -> dict[str, str]:
    """By route, as in "144 of 145". The last report in the log wins."""
    return dict(re.findall(r"(\S+)  +(\d+ of \d+)  ", log))


def summarize(results: Results, sweeps: list[Sweep], baseline: str) -> str:
    stock = results[baseline]
    others = {name: found for name, found in results.items() if name != baseline}
    experts = f", with {stock['backend']} experts" if stock["backend"] else ""
    rows = [["", baseline + experts, *others]]
    for sweep in sweeps:
        for (figure, title), load in itertools.product(sweep.figures.items(), sweep.loads):
            base = stock[str(load)][figure]
            values = [found[str(load)][figure] for found in others.values()]
            cells = [f"{value:.2f} ({gain(figure, base, value):.3f}x)" for value in values]
            rows.append([f"{title}, {load}", f"{base:.2f}", *cells])
    base = stock["kv_tokens"]
    sizes = [found["kv_tokens"] for found in others.values()]
    rows.append(["tokens in the KV cache", str(base), *(f"{n} ({n / base:.2f}x)" for n in sizes)])
    lines = [text.table(rows)]
    for name, found in others.items():
        by_route = layers_run(found["log"])
        if by_route:
            lines += [
                f"\n{name}, against {baseline}: {agreement.compare(stock['run'], found['run'])}",
                *(f"{route}: {run} layers ran" for route, run in by_route.items()),
                *set(re.findall(r"routes serve [\d.]+% of the weight bytes", found["log"])),
            ]
    return "\n".join(lines)


def _load_records(found: Mapping[str, Any], sweep_names: list[str]) -> list[dict[str, Any]]:
    """One for each load that a server has finished."""
    records = []
    for name in sweep_names:
        for load in SWEEPS[name].loads:
            if str(load) in found:
                figures = {figure: round(found[str(load)][figure], 2) for figure in FIGURES}
                records.append({"sweep": name, **load._asdict(), **figures})
    return records


def to_json(options: argparse.Namespace, results: Results) -> str:
    """The setting and the figures, with no logs, in a form that is fit to commit."""
    packages = options.engine, "torch", "transformers"
    versions = {name: importlib.metadata.version(name) for name in packages}
    servers = {}
    for name, found in results.items():
        servers[name] = {
            "routes": name if name in (*options.routes, options.baseline) else "off",
            "layers_run": layers_run(found["log"]),
            "experts_backend": found["backend"],
            "kv_tokens": found["kv_tokens"],
            "loads": _load_records(found, options.measure),
        }
    record = {
        "engine": options.engine,
        "versions": versions | {"kernel-routes": __version__},
        "gpu": torch.cuda.get_device_name(),
        "shape": options.shape,
        "arguments": options.arguments,
        "stream_interval": options.stream_interval,
        "turns": options.turns,
        "servers": servers,
    }
    indented = json.dumps(record, indent=2)
    # Each innermost object goes on one line, so that a load is one line of a diff.
    return re.sub(r"\{\n[^{}]*\}", lambda match: " ".join(match[0].split()), indented) + "\n"


def save(options: argparse.Namespace, results: Results) -> None:
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(to_json(options, results))
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
        for name, found in results.items():
            (options.logs / f"{name}.log").write_text(found["log"])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=sorted(NO_PREFIX_CACHE))
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-30B-A3B")
    parser.add_argument("--routes", nargs="+", default=["auto"], help="KERNEL_ROUTES, by server")
    parser.add_argument("--measure", nargs="+", choices=SWEEPS, default=["loads", "full-cache"])
    parser.add_argument("--fp8", action="store_true", help="add stock FP8, which is lossy")
    parser.add_argument("--fp8-cache", action="store_true", help="add stock with an FP8 KV cache")
    parser.add_argument("--baseline", metavar="ROUTES", help="compare with these, and not stock")
    parser.add_argument("--kv-tokens", type=int, metavar="N", help="of each server's KV cache")
    parser.add_argument(
        "--stream-interval",
        type=int,
        default=1,
        metavar="N",
        help="tokens a reply, to spare the host",
    )
    parser.add_argument("--turns", type=int, default=1, help="the median of so many runs")
    parser.add_argument("--arguments", type=json.loads, default={}, help="for all, as JSON")
    parser.add_argument("--json", type=Path, metavar="FILE", help="the setting and the figures")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="each server's log")
    options = parser.parse_args()
    if options.fp8 and "num_experts" in SHAPES[options.shape]:
        parser.error("--fp8 needs a dense shape: dummy weights send all tokens to a few experts")
    if min(options.turns, options.stream_interval) < 1:
        parser.error("--turns and --stream-interval must be at least 1")
    return options


def run_loads(
    options: argparse.Namespace,
    servers: Mapping[str, HttpServer],
    client: Client,
    results: Results,
) -> None:
    """Saves after each load, so that a run that is cut short keeps what it has measured."""
    for sweep in options.measure:
        for load in SWEEPS[sweep].loads:
            measure(servers, client, load, options.turns, results)
            for name, server in servers.items():
                results[name]["log"] = server.log
            save(options, results)


def main() -> None:
    options = parse()
    engine = options.engine
    shape = SHAPES[options.shape]
    # Each server's KERNEL_ROUTES and its own arguments.
    setups = {routes: (routes, {}) for routes in options.routes}
    baseline = options.baseline or STOCK
    setups[baseline] = (options.baseline or "off", {})
    if options.fp8_cache:
        setups["stock, FP8 cache"] = ("off", {"kv_cache_dtype": "fp8_e4m3"})
    if options.fp8:
        setups["stock FP8"] = ("off", {"quantization": "fp8"})
    # The servers of one group are on the GPU together.
    if options.kv_tokens:
        groups = [list(setups)]
        common = kv_cache_of(engine, shape, options.kv_tokens) | options.arguments
    else:
        groups = [[name] for name in setups]
        common = options.arguments
    common = {"stream_interval": options.stream_interval} | common
    if "prefix-hit" not in options.measure:
        common = NO_PREFIX_CACHE[engine] | common

    results: Results = {}
    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (model / "config.json").write_text(json.dumps(shape))
        tokenizer = seeded_weights.write_tokenizer(model / "tokenizer", shape["vocab_size"])
        common = {"tokenizer" if engine == "vllm" else "tokenizer_path": tokenizer} | common
        waiting: list[tuple[contextlib.ExitStack, dict[str, Start]]] = []
        for group in groups:
            group_stack = stack.enter_context(contextlib.ExitStack())
            starts = {}
            for name in group:
                routes, arguments = setups[name]
                server = waiting_server(engine, model, routes, common | arguments)
                starts[name] = group_stack.enter_context(server)
            waiting.append((group_stack, starts))
        client = Client(engine, model, tokenizer, options.stream_interval)
        for group_stack, starts in waiting:
            with group_stack:
                servers = {name: start() for name, start in starts.items()}
                for name, server in servers.items():
                    results[name] = describe(engine, server, model)
                run_loads(options, servers, client, results)
    print(setting(engine))
    print(summarize(results, [SWEEPS[name] for name in options.measure], baseline))


if __name__ == "__main__":
    main()
