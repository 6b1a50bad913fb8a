"""packed-experts against the engine's Triton experts, on a scratch layer of one shape."""

from collections.abc import Iterator
from functools import partial

import torch

from kernel_routes.autotune import expert_routing, scratch, stock_experts
from kernel_routes.autotune.benchmark import Benchmark, Case
from kernel_routes.autotune.decision import DEFAULT, STOCK
from kernel_routes.layers.moe.layer import ExpertLayer
from kernel_routes.ops import fused_experts, pack

_BATCHES = {"cuda": (1, 16, 512), "cpu": (1, 16)}  # Triton compiles anew for each.


def label(layer: ExpertLayer) -> str:
    experts, hidden, inner = layer.module.w2_weight.shape
    return f"{experts} experts of {inner} x {hidden}, top {layer.top_k}"


def _cases(engine: str, shape: tuple[int, ...], top_k: int, device: torch.device) -> Iterator[Case]:
    experts, hidden, inner = shape
    dtype = torch.bfloat16
    w13 = scratch.weight(device, dtype, experts, 2 * inner, hidden)
    w2 = scratch.weight(device, dtype, experts, hidden, inner)
    packed = pack(w13), pack(w2)
    top_k = min(top_k, experts)
    kernels: dict[str, stock_experts.Experts] = {
        STOCK: lambda x, *routing: partial(stock_experts.by_torch, x, w13, w2, *routing),
        DEFAULT: lambda x, *routing: partial(fused_experts, x, *packed, *routing),
    }
    if w2.is_cuda:  # Triton has no kernels for the CPU.
        kernels[STOCK] = stock_experts.IN_A_SERVER[engine](w13, w2)
    for tokens in _BATCHES[device.type]:
        x = scratch.values(device, dtype, tokens, hidden)
        routings = expert_routing.samples_past_l2(tokens, experts, top_k, device)
        calls = {name: expert_routing.rotating(bind, x, routings) for name, bind in kernels.items()}
        yield Case(tokens, len(routings), calls)


def of(engine: str, layer: ExpertLayer) -> Benchmark:
    shape = tuple(layer.module.w2_weight.shape)
    return Benchmark(label(layer), partial(_cases, engine, shape, layer.top_k))
