"""Forward and backward on 4,096 tokens: a patched model against Transformers' own.

    python benchmarks/training.py vllm

Run it in that engine's environment, on a Hopper GPU, with this project and harness/ installed.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine_harness import checkpoints
from kernel_routes import text
from kernel_routes.selection import ENGINES
from kernel_routes.transformers import patch, token_logprobs
from transformers import AutoConfig, AutoModelForCausalLM

SHAPES = {
    "Qwen3-4B": checkpoints.QWEN3_4B,
    "Qwen3-30B-A3B, 4 layers": checkpoints.QWEN3_30B_A3B | {"num_hidden_layers": 4},
}
BATCHES = ((4, 1024), (1, 4096))
STOCK_EXPERTS = ("grouped_mm", "eager")  # batched_mm would copy an expert for each token.
WARM_UPS, TURNS = 2, 5
Score = Callable[[Any, Tensor], Tensor]


def stock_logprobs(model: Any, ids: Tensor) -> Tensor:
    logits = model(ids, use_cache=False).logits[:, :-1]
    return logits.log_softmax(-1, dtype=torch.float32).gather(2, ids[:, 1:, None])


def measure(model: Any, score: Score, ids: Tensor) -> tuple[float, int]:
    """The median seconds, and the peak bytes."""
    seconds = []
    for turn in range(WARM_UPS + TURNS):
        model.zero_grad()
        if turn == WARM_UPS:
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        started = time.perf_counter()
        score(model, ids).mean().backward()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[WARM_UPS:]), torch.cuda.max_memory_allocated()


def fastest_stock(model: Any, ids: Tensor) -> tuple[float, int]:
    if not hasattr(model.config, "num_experts"):
        return measure(model, stock_logprobs, ids)
    found = []
    for name in STOCK_EXPERTS:
        model.set_experts_implementation(name)
        found.append(measure(model, stock_logprobs, ids))
    return min(found)


def rows_of(name: str, engine: str) -> list[tuple[str, ...]]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = AutoConfig.for_model(**SHAPES[name])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        batches = [torch.randint(config.vocab_size, shape) for shape in BATCHES]
    stock = [fastest_stock(model, ids) for ids in batches]
    patch(model, engine)
    rows = []
    for ids, (seconds, peak) in zip(batches, stock, strict=True):
        ours, our_peak = measure(model, token_logprobs, ids)
        times = f"{1e3 * seconds:.1f}", f"{1e3 * ours:.1f}", f"{ours / seconds:.2f}"
        rows.append(
            (name, " x ".join(map(str, ids.shape)), *times, *map(text.size, (peak, our_peak)))
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=ENGINES)
    engine = parser.parse_args().engine
    head = "", "batch", "stock ms", "patched ms", "ratio", "stock peak", "patched peak"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(text.table([head, *(row for name in SHAPES for row in rows_of(name, engine))]))


if __name__ == "__main__":
    main()
