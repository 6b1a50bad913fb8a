"""The contract and the benchmark of packed-experts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kernel_routes.autotune import expert_routing, stock_experts
from kernel_routes.ops import fused_experts, pack, unpack
from kernel_routes.ops.experts import shape_unsupported_reason
from kernel_routes.validate.checkpoint import Checkpoint, is_of_experts
from kernel_routes.validate.experts import bench_experts, example_weights
from kernel_routes.validate.results import Finding, Timing
from kernel_routes.validate.tensors import accuracy_finding, gaussian, same_bits

# The checkpoints' names for an expert's matrices.
_ROLES = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("gate_up_proj", "input_linear"), "both"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "down"),
}
_SAMPLE_EXPERTS = 4
_SAMPLE_INNER = 512


def _check_layer(w13: Tensor, w2: Tensor) -> Iterator[Finding]:
    experts, hidden, _ = w2.shape
    device = w2.device
    packed = pack(w13), pack(w2)
    sizes = (1, 5, 20, 70, 200, 900) if w2.is_cuda else (1, 5, 20)
    x = gaussian(sizes[-1], hidden, 1, device)
    weights, ids = expert_routing.sample(len(x), experts, min(2, experts), device, skew=1)
    whole = fused_experts(x, *packed, weights, ids)
    plain = fused_experts(x, w13, w2, weights, ids)
    yield Finding("packed and plain experts give the same bits", same_bits(whole, plain))
    parts = (fused_experts(x[-n:], *packed, weights[-n:], ids[-n:]) for n in sizes)
    yield Finding(
        "a token's bits do not depend on the batch",
        all(same_bits(part, whole[-len(part) :]) for part in parts),
        f"1 to {len(x)} tokens",
    )
    exact = stock_experts.by_torch(x.double(), w13, w2, weights, ids)
    yield accuracy_finding([(whole, stock_experts.by_torch(x, w13, w2, weights, ids), exact)])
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
    gate, up, down = (torch.stack(matrices) for matrices in zip(*experts, strict=True))
    if gate.shape != up.shape:
        return None
    w13 = torch.cat((gate, up), dim=1)
    return None if shape_unsupported_reason(w13.shape, down.shape) else (w13, down)


def _keep_sample(samples: dict[str, list[Tensor]], name: str, matrix: Tensor) -> None:
    role = _ROLES.get(name.removesuffix(".weight").rpartition(".")[2])
    if role is None:
        return
    parts = {role: matrix}
    if role == "both":
        parts = dict(zip(("gate", "up"), matrix.chunk(2), strict=False))
    for key, part in parts.items():
        if len(samples[key]) < _SAMPLE_EXPERTS:
            corner = part[:, :_SAMPLE_INNER] if key == "down" else part[:_SAMPLE_INNER]
            samples[key].append(corner.clone())


def check_checkpoint(checkpoint: Checkpoint, device: torch.device) -> Iterator[Finding]:
    """Packs one expert's matrix at a time, however many a tensor holds."""
    of_experts = checkpoint.only(is_of_experts)
    if len(of_experts) == 0:
        return
    samples = defaultdict[str, list[Tensor]](list)
    broken = set()
    matrices = weights = nbytes = 0
    for name, stored in of_experts.read_matrices("experts"):
        matrix = stored.to(device)
        packed = pack(matrix)
        if not same_bits(unpack(packed), matrix):
            broken.add(name)
        matrices += 1
        weights += matrix.numel()
        nbytes += packed.nbytes
        _keep_sample(samples, name, matrix)
    if not matrices:
        return
    figures = {"matrices": matrices, "expert_bits_per_weight": 8 * nbytes / weights}
    detail = f"{matrices} matrices, {figures['expert_bits_per_weight']:.2f} bits a weight"
    if broken:
        detail += f"; differing: {', '.join(sorted(broken)[:5])}"
    yield Finding("the checkpoint's experts come back", not broken, detail, figures)
    if layer := _sample_layer(samples):
        yield from _check_layer(*layer)


def bench(
    route: str, shapes: Sequence[tuple[int, int]], token_counts: Sequence[int]
) -> Iterator[Timing]:
    return bench_experts(fused_experts, route, shapes, token_counts)
