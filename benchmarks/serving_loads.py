"""The loads that serving.py can measure, in named sweeps."""

from typing import NamedTuple

from serving_clients import Load

_THROUGHPUT = {"output_throughput": "tokens a second"}
_TOKEN = {"median_itl_ms": "ms a token"}
_FIRST_TOKEN = {"median_ttft_ms": "ms to the first token"}
_LONG_PROMPTS = (128, 512, 2048, 8192, 32768)


class Sweep(NamedTuple):
    figures: dict[str, str]  # Among the client's results, each with its title.
    loads: tuple[Load, ...]


def _first_token(length: int, shared: int = 0) -> Load:
    """Short prompts are repeated more, since the host blurs them."""
    computed = length - shared
    requests = 21 if computed <= 1024 else 5 if computed <= 8192 else 2
    return Load(1, requests, length, 1, shared)


SWEEPS = {
    "token": Sweep(_TOKEN, tuple(Load(n, n, 64, 128) for n in (1, 32))),
    # For servers with no CUDA graphs, whose steps take several times as long.
    "eager-token": Sweep(_TOKEN, tuple(Load(n, n, 64, 32) for n in (1, 32))),
    "first-token": Sweep(
        _FIRST_TOKEN, tuple(map(_first_token, (128, 512, 600, 1024, 2048, 4096, 8192)))
    ),
    "loads": Sweep(
        _THROUGHPUT,
        (
            Load(1, 3, 1024, 128),
            Load(16, 32, 1024, 128),
            Load(64, 128, 768, 128),
            Load(256, 512, 128, 128),
        ),
    ),
    "chat": Sweep(_THROUGHPUT, tuple(Load(n, 2 * n, 700, 128) for n in (16, 64))),
    # Each needs about 100,000 tokens of KV cache.
    "long": Sweep(
        _THROUGHPUT | _TOKEN,
        (Load(32, 32, 1024, 2048), Load(8, 8, 12000, 400), Load(96, 96, 256, 768)),
    ),
    # Long answers, as in RL.
    "rollouts": Sweep(_THROUGHPUT, tuple(Load(n, n, 512, 1024) for n in (1, 16, 64))),
    "first-token-4096": Sweep(_FIRST_TOKEN, (_first_token(4096),)),
    "long-context": Sweep(_TOKEN, (Load(32, 32, 8192, 192),)),
    "long-prompt": Sweep(_FIRST_TOKEN, tuple(map(_first_token, _LONG_PROMPTS))),
    # All but the last 64 or 256 tokens are cached, as in a later turn of a chat.
    "prefix-hit": Sweep(
        _FIRST_TOKEN,
        (*(_first_token(n, n - 64) for n in _LONG_PROMPTS), _first_token(2048, 2048 - 256)),
    ),
    # A step may yield several tokens, so this takes the time of a whole answer.
    "speculation": Sweep(
        {"median_tpot_ms": "ms a token"}, (Load(1, 2, 1024, 128), Load(16, 16, 2048, 256))
    ),
    # More than stock's KV cache holds in 80 GB, for Qwen3-30B-A3B and for Qwen3-8B.
    "full-cache": Sweep(_THROUGHPUT, (Load(128, 128, 2048, 256),)),
    "full-dense-cache": Sweep(_THROUGHPUT, (Load(256, 256, 1024, 896),)),
}


def gain(figure: str, baseline: float, other: float) -> float:
    return baseline / other if figure.endswith("_ms") else other / baseline
