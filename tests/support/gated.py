"""The gated residual in float64."""

import torch

from support.tensors import exact_linear, gaussian


def weights_for(tokens, hidden, streams, rank, device, dtype=torch.bfloat16):
    """xn; down and inject, with padding that must not be read; and up."""
    width, where = hidden * streams, {"device": device, "dtype": dtype}
    down = gaussian(rank + streams + 3, width, scale=4 * width**-0.5, seed=1, **where)
    down[-3:] = float("nan")
    up = gaussian(width, rank, scale=2 * rank**-0.5, seed=2, **where)
    return gaussian(tokens, width, **where), down, up


def _gemm(x, weight, round_sums):
    sums = exact_linear(x, weight)
    return sums.to(x.dtype).double() if round_sums else sums


def exact_down(xn, weight, streams, rank, round_sums):
    sums = _gemm(xn, weight, round_sums)
    return torch.nn.functional.silu(sums[:, :rank] / streams), sums[:, rank : rank + streams]


def exact_mix(lowrank, xn, weight, streams, round_sums):
    gated = _gemm(lowrank, weight, round_sums).sigmoid() * xn
    return gated.view(len(xn), streams, -1).mean(1)
