"""The experts on the CPU. It rounds where the kernels do, and keeps their invariances."""

import math

import torch
from torch import Tensor
from torch.nn.functional import gelu

from kernel_routes.formats import stored, tiling
from kernel_routes.kernels.gemm.summation import cpu_gemm, tree_sum
from kernel_routes.kernels.moe.expert_operands import Activation, Experts, local_ids
from kernel_routes.kernels.operands import Weight


def _gemm(x: Tensor, weight: Weight, bias: Tensor | None, expert: int) -> Tensor:
    if isinstance(weight, Tensor):
        values = weight[expert]
    else:
        expert_tiles = math.prod(tiling.tile_counts(*weight.shape[1:]))
        tiles = slice(expert * expert_tiles, (expert + 1) * expert_tiles)
        values = weight.decode(tiles, stored.read_header(weight)[1])
    sums = cpu_gemm(x, values)
    return sums if bias is None else sums + bias[expert]


def activate(sums: Tensor, activation: Activation) -> Tensor:
    """In float64: the last bit of a float32 exp depends on the value's place in its tensor."""
    name, alpha, beta, limit = activation
    gate, up = sums.double().chunk(2, dim=1)
    if name != "silu_then_clamp":
        gate = gate.clamp(max=limit)
    if name.startswith("gelu"):
        gate = gelu(gate, approximate="tanh" if name == "gelu_tanh" else "none")
    else:
        gate = gate * torch.sigmoid(alpha * gate)
    if name == "silu_then_clamp":
        gate = gate.clamp(max=limit)
    return gate * (up.clamp(-limit, limit) + beta)


def _sum_by_tree(call: Experts, ids: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    sums = rows.new_zeros((call.segments, *call.x.shape), dtype=torch.float32)
    tokens = torch.arange(len(ids))
    for experts, choices in zip(*ids.T.sort(dim=0, stable=True), strict=True):
        segments = experts.clamp(min=0) * call.segments // call.w13.shape[0]
        sums[segments, tokens] += (
            call.scale * weights[tokens, choices, None] * rows[tokens, choices]
        )
    return tree_sum(sums)


def fill(out: Tensor, call: Experts) -> None:
    ids = local_ids(call)
    rows = call.x.new_zeros((*ids.shape, out.shape[1]))
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        sums = _gemm(call.x[tokens], call.w13, call.w13_bias, expert)
        inner = activate(sums, call.activation).to(rows.dtype)
        rows[tokens, choices] = _gemm(inner, call.w2, call.w2_bias, expert).to(rows.dtype)
    weights = torch.where(ids >= 0, call.topk_weights.float(), 0)
    if call.segments:
        out.copy_(_sum_by_tree(call, ids, weights, rows))
        return
    total = torch.zeros_like(out, dtype=torch.float32)
    for choice in range(ids.shape[1]):
        total += weights[:, choice, None] * rows[:, choice]
    out.copy_(total * call.scale)
