"""The contract and the benchmark of deterministic-experts."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kernel_routes.autotune import stock_experts
from kernel_routes.kernels.gemm.summation import SHARD_COUNTS
from kernel_routes.ops import deterministic_experts, deterministic_routing, join_partials, pack
from kernel_routes.validate.experts import bench_experts, example_weights
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import accuracy_finding, gaussian, same_bits

_EXPERTS = 16
_TOP_K = 6


def in_shards(
    x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, shards: int
) -> Tensor:
    """What that many expert-parallel ranks compute."""
    held = len(w2) // shards
    parts = [
        deterministic_experts(x, *own, weights, ids - rank * held, shards=shards)
        for rank, own in enumerate(zip(w13.split(held), w2.split(held), strict=True))
    ]
    return join_partials(torch.stack(parts), x.dtype)


def check(device: torch.device) -> Iterator[Finding]:
    w13, w2 = example_weights(_EXPERTS, 32, 80, device)
    sizes = (1, 5, 70, 900) if device.type == "cuda" else (1, 5, 12)
    x = gaussian(sizes[-1], 80, 1, device)
    logits = gaussian(sizes[-1], _EXPERTS, 1, device)
    logits[0] = 0
    weights, ids = deterministic_routing(logits, _TOP_K)
    yield Finding("ties go to the lower expert", ids[0].tolist() == [*range(_TOP_K)])
    whole = deterministic_experts(x, w13, w2, weights, ids)
    parts = (
        deterministic_experts(x[-n:], w13, w2, *deterministic_routing(logits[-n:], _TOP_K))
        for n in sizes
    )
    is_same = all(same_bits(part, whole[-len(part) :]) for part in parts)
    yield Finding("a token has the same bits in any batch", is_same, f"1 to {len(x)} tokens")
    is_same = all(same_bits(in_shards(x, w13, w2, weights, ids, n), whole) for n in SHARD_COUNTS)
    yield Finding("1, 2, 4 and 8 ranks give the same bits", is_same)
    packed = deterministic_experts(x, pack(w13), pack(w2), weights, ids)
    yield Finding("packed and plain experts give the same bits", same_bits(packed, whole))
    stock = stock_experts.by_torch(x, w13, w2, weights, ids)
    exact = stock_experts.by_torch(x.double(), w13, w2, weights, ids)
    yield accuracy_finding([(whole, stock, exact)])


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    return bench_experts(deterministic_experts, route, shapes, token_counts)
