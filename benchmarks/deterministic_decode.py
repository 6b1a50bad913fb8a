"""What repeatable bits cost in vLLM's decode: its default and invariant modes, and the routes.

    python benchmarks/deterministic_decode.py

Run it in vLLM's environment, with this project and harness/ installed. Four servers are up at once,
which takes about 72 GiB. Nothing else may use the GPU meanwhile.
"""

import argparse
import contextlib

from whole_model import TIMED_TOKENS, checkpoint, in_turns, parse, random_prompts, setting

from engine_harness.process import EngineProcess

BATCHES = [1, 8, 32]
ARGUMENTS = {
    "skip_tokenizer_init": True,
    "max_model_len": 4096,
    "max_num_seqs": max(BATCHES),
    "max_num_batched_tokens": 2048,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 1 << 30,
    "compilation_config": {"cudagraph_capture_sizes": BATCHES},
}
INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}
VARIABLES = {
    "default": {},
    "invariant": INVARIANT,
    "deterministic": INVARIANT | {"KERNEL_ROUTES": "deterministic-linear"},
    "packed too": INVARIANT | {"KERNEL_ROUTES": "packed-linear,deterministic-linear"},
}


def main() -> None:
    arguments = parse(argparse.ArgumentParser(description=__doc__.splitlines()[0]))
    print(setting("vllm"))
    with checkpoint(arguments.model) as model, contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(EngineProcess("vllm", model, ARGUMENTS, variables, gpu=True))
            for name, variables in VARIABLES.items()
        }
        for batch in BATCHES:
            call = "seconds_per_token", random_prompts(batch), TIMED_TOKENS
            in_turns(f"token at batch {batch}", servers, *call)
        # Between them, these reach each kernel that serves a packed weight.
        for prompts in (*map(random_prompts, (1, 3, 32)), random_prompts(1, 1500)):
            plain, packed = (
                servers[name].call("log_probabilities", prompts, 8)
                for name in ("deterministic", "packed too")
            )
            if plain != packed:
                raise SystemExit(f"Packing changed log-probabilities at batch {len(prompts)}.")
    print("Packing changed no log-probability.")


if __name__ == "__main__":
    main()
