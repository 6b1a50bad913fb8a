"""Operands for the experts' op, and what it should give."""

import math
from unittest import mock

import torch

from kernel_routes.cuda import device as devices
from kernel_routes.ops import pack
from support.tensors import gaussian


def weights_for(experts, hidden, inner, device="cpu"):
    """With escapes, but no large ones: those would hide all other errors in a norm."""
    weights = []
    for seed, shape in enumerate([(experts, 2 * inner, hidden), (experts, hidden, inner)]):
        weight = gaussian(*shape, scale=shape[2] ** -0.5, seed=seed)
        weight[:, 7] = 0
        weight[:, ::5, ::77] *= 2**-20
        weights.append(weight.to(device))
    return weights


def packed(weights):
    """On the CPU, so that the emulator need not compile the packer."""
    with mock.patch.object(devices, "index_of", return_value=None):
        return [pack(weight.cpu()).to(weight.device) for weight in weights]


def batch_for(tokens, hidden, experts, top_k, device="cpu", seed=0, skew=0.0):
    """x, and a router's weights and ids. With `skew`, the first experts are popular."""
    logits = gaussian(tokens, experts, seed=seed + 100, dtype=torch.float32)
    scores, ids = (logits - skew * torch.arange(1, experts + 1).log()).topk(top_k)
    x = gaussian(tokens, hidden, seed=seed + 200, device=device)
    return x, scores.softmax(-1).to(device), ids.int().to(device)


def exact_experts(x, w13, w2, topk_weights, topk_ids, expert_map=None, **options):
    """In float64, with every expert on every token."""
    name, limit = options.get("activation", "silu"), options.get("limit", math.inf)
    places = range(len(w13)) if expert_map is None else expert_map.tolist()
    out = torch.zeros_like(x, dtype=torch.float64)
    for number, place in enumerate(places):
        if place < 0:
            continue
        b13, b2 = (
            options[b][place].double() if b in options else 0 for b in ("w13_bias", "w2_bias")
        )
        gate, up = (x.double() @ w13[place].double().T + b13).chunk(2, -1)
        g = gate if name == "silu_then_clamp" else gate.clamp(max=limit)
        if name == "gelu":
            g = g * (1 + torch.erf(g / math.sqrt(2))) / 2
        elif name == "gelu_tanh":
            g = g * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2
        else:
            g = (g / (1 + torch.exp(-options.get("alpha", 1) * g))).clamp(max=limit)
        inner = g * (up.clamp(-limit, limit) + options.get("beta", 0))
        share = torch.where(topk_ids == number, topk_weights.double(), 0).sum(-1, keepdim=True)
        out += share * (inner @ w2[place].double().T + b2)
    return out * options.get("scale", 1)
