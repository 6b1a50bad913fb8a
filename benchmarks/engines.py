"""Decode, prefill and throughput of a whole engine on the GPU, with routes and without.

    python benchmarks/engines.py vllm --json vllm.json

Run it in the engine's environment, with this project and harness/ installed. Both servers are up
at once, which takes about 60 GiB, and take turns so that drift in the clocks hits both alike.
Nothing else may use the GPU meanwhile.
"""

import argparse
import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from whole_model import TIMED_TOKENS, checkpoint, in_turns, parse, random_prompts, setting

from engine_harness import agreement, settings
from engine_harness.process import EngineProcess

BATCHES = (1, 8, 32, 128)
LONG_PROMPT_TOKENS = 2048
# Under saturation: so many requests wait, so many run, and each has so many tokens in and out.
REQUESTS, MOST_RUNNING, REQUEST_TOKENS = 768, 256, 96
GRAPH_SIZES = [1, 8, 32, 64, 128, 192, MOST_RUNNING]
# Each engine's default mode, with few graph sizes and a KV cache that leaves room for two servers.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "vllm": {
        "max_model_len": 4096,
        "max_num_seqs": MOST_RUNNING,
        "gpu_memory_utilization": 0.3,
        "kv_cache_memory_bytes": 7 << 30,
        "compilation_config": {"cudagraph_capture_sizes": GRAPH_SIZES},
    },
    "sglang": {
        **settings.small_server("sglang", gpu=True),
        "context_length": 4096,
        "max_running_requests": MOST_RUNNING,
        "max_total_tokens": 50_000,
        "cuda_graph_bs_decode": GRAPH_SIZES,
        "disable_prefill_cuda_graph": False,
        "sleep_on_idle": False,
    },
}


@contextlib.contextmanager
def servers(engine: str, model: Path, routes: str) -> Iterator[tuple[EngineProcess, EngineProcess]]:
    arguments = ARGUMENTS[engine] | {"skip_tokenizer_init": True}
    both: dict[str, str] = {}
    if "deterministic-linear" in routes:  # It is timed against the invariant mode that it needs.
        both["VLLM_BATCH_INVARIANT"] = "1"
        arguments |= {"enable_deterministic_inference": True} if engine == "sglang" else {}
    variables = both | {"KERNEL_ROUTES": routes}
    with (
        EngineProcess(engine, model, arguments, both, gpu=True) as stock,
        EngineProcess(engine, model, arguments, variables, gpu=True) as routed,
    ):
        yield stock, routed


def measure(stock: EngineProcess, routed: EngineProcess) -> dict[str, Any]:
    prompts = random_prompts(max(BATCHES))
    cases = {
        **{
            f"token at batch {n}": ("seconds_per_token", prompts[:n], TIMED_TOKENS) for n in BATCHES
        },
        "first token": ("seconds_for", random_prompts(1, LONG_PROMPT_TOKENS), 1),
        "saturated run": ("seconds_for", random_prompts(REQUESTS, REQUEST_TOKENS), REQUEST_TOKENS),
    }
    pair = {"stock": stock, "routed": routed}
    results: dict[str, Any] = {label: in_turns(label, pair, *call) for label, call in cases.items()}

    # The stock engine's own noise: other batch sizes take other kernels, with other roundings.
    def alone(server: EngineProcess) -> agreement.Run:
        return [server.call("log_probabilities", [prompt], 16)[0] for prompt in prompts[:8]]

    reference = alone(stock)
    runs = {
        "stock, in a batch of 64": stock.call("log_probabilities", prompts[:64], 16)[:8],
        "routed, alone": alone(routed),
        "routed, in a batch of 8": routed.call("log_probabilities", prompts[:8], 16),
    }
    results["log_probability_gaps"] = {}
    for name, run in runs.items():
        found = agreement.compare(reference, run)
        results["log_probability_gaps"][name] = dataclasses.asdict(found)
        print(f"log-probabilities against stock alone: {name}: {found}")

    (report,) = routed.call("reports")
    results["routes"] = report["routes"]
    for name, route in report["routes"].items():
        run = sum(count > 0 for count in route["calls"].values())
        print(f"{name}: {run} layers ran, {len(route['declined'])} declined;", *route["notes"])
        for reason, count in Counter(route["declined"].values()).items():
            print(f"  {count} declined: {reason}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=sorted(ARGUMENTS))
    parser.add_argument("--routes", default="packed-linear", help="the value of KERNEL_ROUTES")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parse(parser)
    results = {"setting": setting(arguments.engine)}
    print(results["setting"])
    with (
        checkpoint(arguments.model) as model,
        servers(arguments.engine, model, arguments.routes) as pair,
    ):
        results |= measure(*pair)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
