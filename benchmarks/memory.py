"""Loading, the KV cache and an update, with packed-linear and without, and under a memory limit.

    python benchmarks/memory.py vllm

Run it in the engine's environment, with this project and harness/ installed. The servers take the
GPU in turns, with their default share of its memory, so nothing else may use it meanwhile.
"""

import argparse
import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from whole_model import checkpoint, parse, random_prompts, setting

from engine_harness import agreement, probes, settings
from engine_harness.launch import EngineStoppedError
from engine_harness.process import EngineProcess

ENGINE_BYTES = 1 << 30  # Under the limit, for a small KV cache and the activations.
KV_TOKENS = {
    "vllm": r"KV cache size: ([\d,]+) tokens",
    "sglang": r"(?:is allocated|VA upper bound)\. .*?#tokens: (\d+)",
}
NO_GRAPHS = {"vllm": {"enforce_eager": True}, "sglang": {"disable_cuda_graph": True}}
WHOLE_GPU = {
    "vllm": {"max_model_len": 4096},
    "sglang": settings.small_server("sglang", gpu=True) | {"max_total_tokens": None},
}
SLEEP = {"vllm": {"enable_sleep_mode": True}, "sglang": {"enable_memory_saver": True}}


def measure(engine: str, model: Path, turn: str, routes: str, mode: str) -> dict[str, Any]:
    variables = {"KERNEL_ROUTES": routes, "HARNESS_GPU_TURN": turn}
    arguments = WHOLE_GPU[engine] | (SLEEP[engine] if mode == "sleep" else {})
    if mode == "limited":
        checkpoint_bytes = sum(path.stat().st_size for path in model.glob("*.safetensors"))
        variables["HARNESS_GPU_BYTES"] = str(int(0.9 * checkpoint_bytes) + ENGINE_BYTES)
        arguments = settings.small_server(engine, gpu=True)
    arguments = arguments | NO_GRAPHS[engine] | {"skip_tokenizer_init": True}
    found: dict[str, Any] = {}
    with EngineProcess(engine, model, arguments, variables, gpu=True) as server:
        try:
            reports = server.call("reports")
        except EngineStoppedError:
            if "out of memory" not in server.log:
                raise
            return {"failure": "out of memory"}
        seconds, peak, held = re.search(probes.LOADED, server.log).groups()
        found |= {"load_seconds": float(seconds), "peak_bytes": int(peak), "bytes": int(held)}
        found["kv_tokens"] = int(re.search(KV_TOKENS[engine], server.log)[1].replace(",", ""))
        for route in (route for report in reports for route in report["routes"].values()):
            found |= {"saved_bytes": -route["extra_bytes"], "notes": route["notes"]}
        if reports:
            found["runs"] = [server.call("log_probabilities", random_prompts(1), 8)]
        if mode == "default":
            started = time.perf_counter()
            server.call("update_from_disk", str(model))
            found["update_seconds"] = round(time.perf_counter() - started, 2)
            if reports:
                found["runs"].append(server.call("log_probabilities", random_prompts(1), 8))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=sorted(KV_TOKENS))
    arguments = parse(parser)
    print(setting(arguments.engine))
    cases = [
        (r, mode) for mode in ("default", "sleep", "limited") for r in ("off", "packed-linear")
    ]
    with (
        checkpoint(arguments.model) as model,
        tempfile.NamedTemporaryFile() as turn,
        # An SGLang worker takes GPU memory while it waits, which would come out of others' caches.
        ThreadPoolExecutor(1 if arguments.engine == "sglang" else len(cases)) as pool,
    ):
        futures = [pool.submit(measure, arguments.engine, model, turn.name, *c) for c in cases]
        runs = []
        for case, future in zip(cases, futures, strict=True):
            error = future.exception()
            found = {"failure": str(error)} if error else future.result()
            runs += map(agreement.as_integers, found.pop("runs", ()))
            print(*case, json.dumps(found), flush=True)
    are_equal = len(runs) == 4 and all(run == runs[0] for run in runs)
    print("The update, sleep mode and the limit change no log-probability:", are_equal)


if __name__ == "__main__":
    main()
