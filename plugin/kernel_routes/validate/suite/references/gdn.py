"""The gated delta rule, token by token in float64. A state is [value heads, V, K]."""

import itertools

import torch
from torch import Tensor


def _unit(x: Tensor, value_heads: int) -> Tensor:
    x = x.double().repeat_interleave(value_heads // x.shape[-2], dim=-2)
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def _step(state: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    state = state * log_decay.exp()[..., None, None]
    error = v - (state * k[..., None, :]).sum(-1)
    return state + (beta[..., None] * error)[..., None] * k[..., None, :]


def decode(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    states: Tensor,
    slots: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    rate = a.double() + dt_bias.double()
    log_decay = -A_log.double().exp() * torch.logaddexp(rate, torch.zeros_like(rate))
    q, k = _unit(q, v.shape[1]), _unit(k, v.shape[1])
    state = _step(states[slots.long()].double(), k, v.double(), log_decay, b.double().sigmoid())
    return (scale * (state * q[..., None, :]).sum(-1)).to(v.dtype), state.float()


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    states: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    q, k = _unit(q, v.shape[1]), _unit(k, v.shape[1])
    out, final = torch.empty_like(v), states[slots.long()].double()
    for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        for t in range(start, end):
            final[i] = _step(final[i], k[t], v[t].double(), g[t].double(), beta[t].double())
            out[t] = scale * (final[i] * q[t, :, None]).sum(-1)
    return out, final.float()
