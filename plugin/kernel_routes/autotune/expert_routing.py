"""Random routings of tokens to experts, for self-tests, checks and benchmarks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernel_routes.autotune import stock_experts, timer

Routing = tuple[Tensor, Tensor]  # The router's weights and ids.
_ROUTINGS = 16  # Small batches rotate through this many, or their experts would stay in L2.


def sample(
    tokens: int, experts: int, top_k: int, device: torch.device, skew: float = 0, seed: int = 0
) -> Routing:
    """With a skew of 1, an expert's odds fall with its rank as in Zipf's law."""
    generator = torch.Generator().manual_seed(seed)
    ranks = torch.randperm(experts, generator=generator) + 1
    logits = torch.randn(tokens, experts, generator=generator) - skew * ranks.log()
    scores, ids = logits.topk(top_k)
    return scores.float().softmax(-1).to(device), ids.int().to(device)


def samples_past_l2(
    tokens: int, experts: int, top_k: int, device: torch.device, skew: float = 0
) -> list[Routing]:
    """Enough routings that a benchmark which rotates through them reads its weights from HBM."""
    count = _ROUTINGS if tokens * top_k < experts else 2
    return [sample(tokens, experts, top_k, device, skew, seed) for seed in range(count)]


def rotating(bind: stock_experts.Experts, x: Tensor, routings: Sequence[Routing]) -> timer.Call:
    """A call for the timer, whose argument chooses one of the routings."""
    calls = [bind(x, *routing) for routing in routings]
    return lambda index: calls[index]()
