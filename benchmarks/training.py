"""Forward and backward: a patched model against Transformers' own.

    python benchmarks/training.py [--shape NAME] [--layers N]

It needs a GPU with 80 GiB, Transformers, and this project with harness/. The longest sequence runs
with gradient checkpointing on both sides.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from engine_harness import checkpoints, hybrid_checkpoints
from kernel_routes import text
from kernel_routes.transformers import patch, token_logprobs
from transformers import AutoConfig, AutoModelForCausalLM

SHAPES = {
    "Qwen3-4B": checkpoints.QWEN3_4B,
    "Qwen3-30B-A3B, 4 layers": checkpoints.QWEN3_30B_A3B | {"num_hidden_layers": 4},
    "Qwen3.5-9B, 8 layers": hybrid_checkpoints.QWEN3_5_9B
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 8, "layer_types": None},
}
BATCHES = ((4, 1024), (1, 4096), (1, 32768))
MOST_UNCHECKPOINTED_TOKENS = 4096
STOCK_EXPERTS = ("grouped_mm", "eager")  # batched_mm would copy an expert for each token.
LEAST_SECONDS = 1  # Passes repeat until they have taken this long, after one that is not timed.
Score = Callable[[Any, Tensor], Tensor]


def pick_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(2, targets[..., None])


def stock_logprobs(model: Any, ids: Tensor) -> Tensor:
    logits = model(ids, use_cache=False).logits[:, :-1]
    if not model.is_gradient_checkpointing:
        return pick_logprobs(logits, ids[:, 1:])
    # All the FP32 log-probabilities at once would not fit.
    chunks = (x.split(MOST_UNCHECKPOINTED_TOKENS, dim=1) for x in (logits, ids[:, 1:]))
    picked = [
        checkpoint(pick_logprobs, *chunk, use_reentrant=False)
        for chunk in zip(*chunks, strict=True)
    ]
    return torch.cat(picked, dim=1)


def time_pass(model: Any, score: Score, ids: Tensor) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    score(model, ids).mean().backward()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    model.zero_grad()
    return seconds


def measure(model: Any, score: Score, ids: Tensor) -> tuple[float, int]:
    """The median seconds, and the peak bytes."""
    if ids.numel() > MOST_UNCHECKPOINTED_TOKENS:
        model.gradient_checkpointing_enable()
    else:
        model.gradient_checkpointing_disable()
    time_pass(model, score, ids)
    torch.cuda.reset_peak_memory_stats()
    seconds: list[float] = []
    while sum(seconds) < LEAST_SECONDS:
        seconds.append(time_pass(model, score, ids))
    return statistics.median(seconds), torch.cuda.max_memory_allocated()


def fastest_stock(model: Any, ids: Tensor) -> tuple[float, int]:
    if not hasattr(model.config, "num_experts"):
        return measure(model, stock_logprobs, ids)
    found = []
    for name in STOCK_EXPERTS:
        model.set_experts_implementation(name)
        found.append(measure(model, stock_logprobs, ids))
    return min(found)


def rows_of(name: str, layers: int | None) -> list[tuple[str, ...]]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        changes = {"num_hidden_layers": layers} if layers else {}
        config = AutoConfig.for_model(**SHAPES[name] | changes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        batches = [torch.randint(config.vocab_size, shape) for shape in BATCHES]
    stock = [fastest_stock(model, ids) for ids in batches]
    patch(model)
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
    parser.add_argument("--shape", choices=SHAPES, help="only this one")
    parser.add_argument("--layers", type=int, help="in place of the shape's")
    arguments = parser.parse_args()
    names = [arguments.shape] if arguments.shape else SHAPES
    rows = [row for name in names for row in rows_of(name, arguments.layers)]
    head = "", "batch", "stock ms", "patched ms", "ratio", "stock peak", "patched peak"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(text.table([head, *rows]))


if __name__ == "__main__":
    main()
