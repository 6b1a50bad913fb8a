"""The contract and the benchmark of packed-experts."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from kernel_routes.autotune import stock_experts, timer
from kernel_routes.errors import ConfigError
from kernel_routes.kernels.moe.expert_operands import Activation
from kernel_routes.kernels.moe.experts_cpu import activate
from kernel_routes.ops import fused_experts, pack, unpack
from kernel_routes.ops.experts import shape_unsupported_reason
from kernel_routes.validate.checkpoint import Checkpoint, is_of_experts
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import accuracy_finding, gaussian, same_bits

Routing = tuple[Tensor, Tensor]  # Weights and ids.
# Experts, top k, inner width and hidden width.
MODELS = {
    "Qwen3-30B-A3B": (128, 8, 768, 2048),
    "Qwen3.5-35B-A3B": (256, 8, 512, 2048),
    "Mixtral-8x7B": (8, 2, 14336, 4096),
}
TOKEN_COUNTS = (1, 8, 32, 128, 256, 512, 1024, 2048, 8192)
_SKEWS = {"uniform": 0.0, "skewed": 1.0}
_ROUTINGS = 16  # Small batches rotate through so many, or their experts would stay in L2.
# The checkpoints' names for an expert's matrices.
_ROLES = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("gate_up_proj", "input_linear"), "both"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "down"),
}
_SAMPLE_EXPERTS, _SAMPLE_INNER = 4, 512


def routing(
    tokens: int, experts: int, top_k: int, device: torch.device, skew: float = 0, seed: int = 0
) -> Routing:
    """With a skew of 1, an expert's odds fall with its rank as in Zipf's law."""
    generator = torch.Generator().manual_seed(seed)
    ranks = torch.randperm(experts, generator=generator) + 1
    logits = torch.randn(tokens, experts, generator=generator) - skew * ranks.log()
    scores, ids = logits.topk(top_k)
    return scores.float().softmax(-1).to(device), ids.int().to(device)


def example_weights(
    experts: int, inner: int, hidden: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    w13 = gaussian(experts * 2 * inner, hidden, 0.02, device).view(experts, -1, hidden)
    return w13, gaussian(experts * hidden, inner, 0.02, device).view(experts, hidden, -1)


def by_torch(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    activation: Activation | None = None,
) -> Tensor:
    """In x's type, rounded where both engines' Triton kernels round."""
    wide = torch.promote_types(x.dtype, torch.float32)
    out = torch.zeros_like(x, dtype=wide)
    for expert in range(len(w13)):
        sums = linear(x, w13[expert].to(x.dtype)).to(wide)
        gate, up = sums.chunk(2, dim=1)
        inner = (activate(sums, activation) if activation else silu(gate) * up).to(x.dtype).to(wide)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        out += (share * linear(inner, w2[expert].to(wide))).to(x.dtype)
    return out.to(x.dtype)


def _check_layer(w13: Tensor, w2: Tensor) -> Iterator[Finding]:
    (experts, hidden, _), device, held = w2.shape, w2.device, (pack(w13), pack(w2))
    sizes = (1, 5, 20, 70, 200, 900) if w2.is_cuda else (1, 5, 20)
    x = gaussian(sizes[-1], hidden, 1, device)
    weights, ids = routing(len(x), experts, min(2, experts), device, skew=1)
    whole = fused_experts(x, *held, weights, ids)
    plain = fused_experts(x, w13, w2, weights, ids)
    yield Finding("packed and plain experts give the same bits", same_bits(whole, plain))
    parts = (fused_experts(x[-n:], *held, weights[-n:], ids[-n:]) for n in sizes)
    yield Finding(
        "a token's bits do not depend on the batch",
        all(same_bits(part, whole[-len(part) :]) for part in parts),
        f"1 to {len(x)} tokens",
    )
    exact = by_torch(x.double(), w13, w2, weights, ids)
    yield accuracy_finding([(whole, by_torch(x, w13, w2, weights, ids), exact)])
    for name, bind in stock_experts.triton(w13, w2).items():
        yield accuracy_finding([(whole, bind(x, weights, ids)(), exact)], name)


def check(device: torch.device) -> Iterator[Finding]:
    w13, w2 = example_weights(5, 80, 336, device)
    for weight in (w13, w2):
        weight[:, 1] = 0
        weight[:, ::7, ::97] *= 2**-20
    yield from _check_layer(w13, w2)


def _sample_layer(samples: dict[str, list[Tensor]]) -> tuple[Tensor, Tensor] | None:
    """None unless the matrices make up experts that the op takes."""
    experts = list(zip(samples["gate"], samples["up"], samples["down"], strict=False))
    if not experts or len({tuple(m.shape for m in expert) for expert in experts}) > 1:
        return None
    gate, up, down = map(torch.stack, zip(*experts, strict=True))
    if gate.shape != up.shape:
        return None
    w13 = torch.cat((gate, up), dim=1)
    return None if shape_unsupported_reason(w13.shape, down.shape) else (w13, down)


def _keep_sample(samples: dict[str, list[Tensor]], name: str, matrix: Tensor) -> None:
    role = _ROLES.get(name.removesuffix(".weight").rpartition(".")[2])
    halves = zip(("gate", "up"), matrix.chunk(2), strict=False)
    for key, part in halves if role == "both" else [(role, matrix)] if role else ():
        if len(samples[key]) < _SAMPLE_EXPERTS:
            corner = part[:, :_SAMPLE_INNER] if key == "down" else part[:_SAMPLE_INNER]
            samples[key].append(corner.clone())


def check_checkpoint(checkpoint: Checkpoint, device: torch.device) -> Iterator[Finding]:
    """One expert's matrix at a time, however many a tensor holds."""
    of_experts, samples = checkpoint.only(is_of_experts), defaultdict[str, list[Tensor]](list)
    broken, matrices, weights, nbytes = set(), 0, 0, 0
    for name, stored in of_experts.read_matrices("experts") if len(of_experts) else ():
        matrix = stored.to(device)
        packed = pack(matrix)
        if not same_bits(unpack(packed), matrix):
            broken.add(name)
        matrices, weights, nbytes = matrices + 1, weights + matrix.numel(), nbytes + packed.nbytes
        _keep_sample(samples, name, matrix)
    if not matrices:
        return
    figures = {"matrices": matrices, "expert_bits_per_weight": 8 * nbytes / weights}
    detail = f"{matrices} matrices, {figures['expert_bits_per_weight']:.2f} bits a weight"
    detail += f"; differing: {', '.join(sorted(broken)[:5])}" if broken else ""
    yield Finding("the checkpoint's experts come back", not broken, detail, figures)
    if layer := _sample_layer(samples):
        yield from _check_layer(*layer)


def routings_past_l2(
    tokens: int, experts: int, top_k: int, device: torch.device, skew: float = 0
) -> list[Routing]:
    copies = _ROUTINGS if tokens * top_k < experts else 2
    return [routing(tokens, experts, top_k, device, skew, i) for i in range(copies)]


def in_turn(bind: stock_experts.Experts, x: Tensor, routings: Sequence[Routing]) -> timer.Call:
    calls = [bind(x, *each) for each in routings]
    return lambda turn: calls[turn]()


def _best_tile(times: dict[str, float]) -> dict[str, float]:
    """Contenders that differ only after "#" count as one."""
    slowest_first = sorted(times, key=times.__getitem__, reverse=True)
    best = {name.partition("#")[0]: times[name] for name in slowest_first}
    return dict(sorted(best.items()))


def _bench_model(
    op: Callable[..., Tensor], name: str, sizes: Sequence[int], token_counts: Sequence[int]
) -> Iterator[Timing]:
    experts, top_k, inner, hidden = sizes
    device = torch.device("cuda")
    w13, w2 = example_weights(experts, inner, hidden, device)
    held, kernels = (pack(w13), pack(w2)), stock_experts.triton(w13, w2)
    for tile, bind in enumerate(stock_experts.flashinfer_gemms(w13, w2)):
        kernels[f"FlashInfer's GEMMs#{tile}"] = bind
    kernels["packed"] = lambda x, *chosen: partial(op, x, *held, *chosen)
    for (kind, skew), tokens in itertools.product(_SKEWS.items(), token_counts):
        x = gaussian(tokens, hidden, 1, device)
        routings = routings_past_l2(tokens, experts, top_k, device, skew)
        calls = {label: in_turn(bind, x, routings) for label, bind in kernels.items()}
        chained, spaced = map(_best_tile, timer.time_all(calls, len(routings), least_calls=1))
        best = min(chained.keys() - {"packed"}, key=chained.__getitem__, default=None)
        yield Timing(f"{name}, {kind}", tokens, True, best, "packed", chained, spaced)


def bench(
    route: str,
    shapes: Sequence[tuple[int, int]],
    token_counts: Sequence[int],
    op: Callable[..., Tensor] = fused_experts,
) -> Iterator[Timing]:
    """A shape is that of an expert's gate matrix, in a layer of 128 experts with top 8."""
    models = {f"{inner}x{hidden}": (128, 8, inner, hidden) for inner, hidden in shapes} or MODELS
    for experts, _, inner, hidden in models.values():
        if reason := shape_unsupported_reason(
            (experts, 2 * inner, hidden), (experts, hidden, inner)
        ):
            raise ConfigError(f"{route} cannot be timed: {reason}.")
    for name, sizes in models.items():
        yield from _bench_model(op, name, sizes, token_counts or TOKEN_COUNTS)
