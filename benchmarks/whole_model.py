"""What the benchmarks of whole engines share: the model, the prompts, and timing in turns."""

import argparse
import contextlib
import importlib.metadata
import random
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from engine_harness import checkpoints
from engine_harness.process import EngineProcess

PROMPT_TOKENS = 64
TIMED_TOKENS = 64
REPEATS = 3


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--model", type=Path, help="default: Qwen3-8B's shape, Gaussian weights")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    return arguments


def setting(engine: str) -> str:
    version = importlib.metadata.version(engine)
    return f"{engine} {version}, torch {torch.__version__}, {torch.cuda.get_device_name()}"


@contextlib.contextmanager
def checkpoint(given: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        model = given or checkpoints.write_qwen(
            Path(folder), checkpoints.QWEN3_8B, seed=0, device="cuda"
        )
        torch.cuda.empty_cache()
        yield model.resolve()


def random_prompts(count: int, length: int = PROMPT_TOKENS) -> list[list[int]]:
    generator = random.Random(0)
    return [generator.choices(range(1000), k=length) for _ in range(count)]


def in_turns(label: str, servers: Mapping[str, EngineProcess], *call: Any) -> dict[str, Any]:
    """Milliseconds, by a driver's method that returns seconds. The first turn only warms up."""
    turns = [[1000 * s.call(*call) for s in servers.values()] for _ in range(1 + REPEATS)][1:]
    medians = dict(zip(servers, map(statistics.median, zip(*turns, strict=True)), strict=True))
    first = next(iter(medians.values()))
    cells = (f"{name} {ms:.3f} ms ({first / ms:.3f}x)" for name, ms in medians.items())
    print(f"{label}:", ", ".join(cells))
    return {**medians, "turns": turns}
