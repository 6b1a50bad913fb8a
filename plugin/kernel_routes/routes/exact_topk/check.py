"""The contract and the benchmark of exact-topk."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kernel_routes.autotune import timer
from kernel_routes.errors import ConfigError
from kernel_routes.ops import topk
from kernel_routes.validate import stock
from kernel_routes.validate.results import Finding, Timing

_K = 512
_SIZES = ((1, 2048), (8, 16384), (8, 65536), (1024, 8192))
_KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "Gaussian": lambda noise: noise,
    "close": lambda noise: 10 + 0.3 * noise,
    "tied": lambda noise: noise.mul(4).round(),
}


def _scores(kind: str, rows: int, length: int, device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return _KINDS[kind](torch.randn(rows, length, generator=generator, device=device))


def _by_sorting(row: list[float]) -> list[int]:
    def highest_first_and_nan_last(index: int) -> tuple[bool, float]:
        return (True, 0) if math.isnan(row[index]) else (False, -row[index])

    best = sorted(range(len(row)), key=highest_first_and_nan_last)
    return sorted(best[:_K]) + [-1] * (_K - len(row))


def check(device: torch.device) -> Iterator[Finding]:
    lengths = [0, 100, 513, 5000, 40_001]
    for kind in _KINDS:
        scores = _scores(kind, len(lengths), max(lengths), device)
        scores[:, ::97] = math.nan
        found = topk(scores, torch.tensor(lengths, device=device), _K).tolist()
        expected = [_by_sorting(row[:n]) for row, n in zip(scores.tolist(), lengths, strict=True)]
        yield Finding("the top k equals a stable sort's", found == expected, f"{kind} scores")


def _candidates(lengths: Tensor) -> dict[str, Callable[[Tensor], object]]:
    found: dict[str, Callable[[Tensor], object]] = {"torch": lambda x: x.topk(_K, sorted=False)}
    if fast_topk := stock.sglang_kernel("attention.fast_topk", "fast_topk"):
        found["SGLang"] = lambda x: fast_topk(x, lengths, _K)
    if vllm_topk := stock.vllm_topk(len(lengths), _K, lengths.device):
        found["vLLM"] = lambda x: vllm_topk(x, lengths)
    return found | {"exact": lambda x: topk(x, lengths, _K)}


def _rotating(op: Callable[[Tensor], object], inputs: Sequence[Tensor]) -> timer.Call:
    return lambda index: op(inputs[index])


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    """A shape is rows by length. The scores were just computed, so they may be in L2."""
    if any(length < _K for _, length in shapes):
        raise ConfigError(f"{route} is timed at k = {_K}, so a row needs that many scores.")
    device = torch.device("cuda")
    sizes = shapes or [(rows, n) for rows, n in _SIZES if rows in token_counts] or _SIZES
    for rows, length in sizes:
        lengths = torch.full((rows,), length, dtype=torch.int32, device=device)
        for kind in _KINDS:
            inputs = [_scores(kind, rows, length, device, seed) for seed in range(8)]
            calls = {name: _rotating(op, inputs) for name, op in _candidates(lengths).items()}
            with_overlap, without_overlap = timer.time_all(calls, len(inputs))
            fastest = min(calls.keys() - {"exact"}, key=with_overlap.__getitem__)
            case = f"{length} {kind} scores"
            yield Timing(case, rows, True, fastest, "exact", with_overlap, without_overlap)
