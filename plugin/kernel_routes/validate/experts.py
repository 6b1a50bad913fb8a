"""The example weights and the benchmark that the checks of both expert routes share."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from kernel_routes.autotune import expert_routing, stock_experts, timer
from kernel_routes.errors import ConfigError
from kernel_routes.ops import pack
from kernel_routes.ops.experts import shape_unsupported_reason
from kernel_routes.validate.results import Timing
from kernel_routes.validate.tensors import gaussian

# Experts, top k, inner width and hidden width.
MODELS = {
    "Qwen3-30B-A3B": (128, 8, 768, 2048),
    "Qwen3.5-35B-A3B": (256, 8, 512, 2048),
    "Mixtral-8x7B": (8, 2, 14336, 4096),
}
TOKEN_COUNTS = (1, 8, 32, 128, 256, 512, 1024, 2048, 8192)
_SKEWS = {"uniform": 0.0, "skewed": 1.0}


def example_weights(
    experts: int, inner: int, hidden: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    w13 = gaussian(experts * 2 * inner, hidden, 0.02, device).view(experts, -1, hidden)
    w2 = gaussian(experts * hidden, inner, 0.02, device).view(experts, hidden, -1)
    return w13, w2


def _best_tiles(times: dict[str, float]) -> dict[str, float]:
    """Names that differ only after "#" are tiles of one kernel, which gets its best time."""
    slowest_first = sorted(times, key=times.__getitem__, reverse=True)
    best = {name.partition("#")[0]: times[name] for name in slowest_first}
    return dict(sorted(best.items()))


def _bench_model(
    op: Callable[..., Tensor], name: str, sizes: Sequence[int], token_counts: Sequence[int]
) -> Iterator[Timing]:
    experts, top_k, inner, hidden = sizes
    device = torch.device("cuda")
    w13, w2 = example_weights(experts, inner, hidden, device)
    packed = pack(w13), pack(w2)
    kernels = stock_experts.triton(w13, w2)
    for tile, bind in enumerate(stock_experts.flashinfer_gemms(w13, w2)):
        kernels[f"FlashInfer's GEMMs#{tile}"] = bind
    kernels["packed"] = lambda x, *routing: partial(op, x, *packed, *routing)
    for (kind, skew), tokens in itertools.product(_SKEWS.items(), token_counts):
        x = gaussian(tokens, hidden, 1, device)
        routings = expert_routing.samples_past_l2(tokens, experts, top_k, device, skew)
        calls = {
            label: expert_routing.rotating(bind, x, routings) for label, bind in kernels.items()
        }
        with_overlap, without_overlap = timer.time_all(calls, len(routings), least_calls=1)
        with_overlap = _best_tiles(with_overlap)
        without_overlap = _best_tiles(without_overlap)
        baselines = with_overlap.keys() - {"packed"}
        best = min(baselines, key=with_overlap.__getitem__, default=None)
        yield Timing(f"{name}, {kind}", tokens, True, best, "packed", with_overlap, without_overlap)


def bench_experts(
    op: Callable[..., Tensor],
    route: str,
    shapes: Sequence[tuple[int, int]],
    token_counts: Sequence[int],
) -> Iterator[Timing]:
    """Times `op` on packed weights, against the engines' default kernels.

    A shape is that of an expert's gate matrix, in a layer of 128 experts with top 8.
    """
    models = {f"{inner}x{hidden}": (128, 8, inner, hidden) for inner, hidden in shapes} or MODELS
    for experts, _, inner, hidden in models.values():
        reason = shape_unsupported_reason((experts, 2 * inner, hidden), (experts, hidden, inner))
        if reason:
            raise ConfigError(f"{route} cannot be timed: {reason}.")
    for name, sizes in models.items():
        yield from _bench_model(op, name, sizes, token_counts or TOKEN_COUNTS)
