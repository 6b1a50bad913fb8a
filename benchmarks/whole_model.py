"""What the benchmarks of whole engines share: the model and the prompts."""

import argparse
import contextlib
import importlib.metadata
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from engine_harness import checkpoints

PROMPT_TOKENS = 64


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
