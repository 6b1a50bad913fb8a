"""The KV cache that an engine's own log reports, with routes and without.

    python benchmarks/kv_cache.py vllm

Run it in the engine's environment, with this project and harness/ installed. The servers start one
after the other with their default share of the memory, so nothing else may use the GPU meanwhile.
"""

import argparse
import re
import time
from pathlib import Path

import torch
from whole_model import checkpoint, parse

from engine_harness import settings
from engine_harness.process import EngineProcess

START_SECONDS = 600
LOG_LINES = {
    "vllm": r"KV cache size: ([\d,]+) tokens",
    "sglang": r"(?:is allocated|VA upper bound)\. .*?#tokens: (\d+)",
}
ARGUMENTS = {
    "vllm": {"enforce_eager": True, "max_model_len": 4096},
    "sglang": settings.small_server("sglang", gpu=True) | {"max_total_tokens": None},
}


def kv_tokens(engine: str, model: Path, routes: str) -> int:
    arguments = ARGUMENTS[engine] | {"skip_tokenizer_init": True}
    with EngineProcess(engine, model, arguments, {"KERNEL_ROUTES": routes}, gpu=True) as server:
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(LOG_LINES[engine], server.log)):
            if not server.is_running or time.monotonic() > deadline:
                raise SystemExit(f"No cache size was logged. The log ends:\n{server.log[-4000:]}")
            time.sleep(0.2)
    return int(found[1].replace(",", ""))


def wait_until_memory_is_back(free_bytes: int) -> None:
    deadline = time.monotonic() + 60
    while torch.cuda.mem_get_info()[0] < free_bytes and time.monotonic() < deadline:
        time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=sorted(ARGUMENTS))
    arguments = parse(parser)
    with checkpoint(arguments.model) as model:
        free_bytes, _ = torch.cuda.mem_get_info()
        for routes in ("off", "packed-linear"):
            print(f"{routes}: {kv_tokens(arguments.engine, model, routes):,} tokens")
            wait_until_memory_is_back(free_bytes - (64 << 20))


if __name__ == "__main__":
    main()
