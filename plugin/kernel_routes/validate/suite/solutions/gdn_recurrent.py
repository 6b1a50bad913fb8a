"""The plugin's gated delta net without its convolution, on a copy of the states."""

import torch
from torch import Tensor

from kernel_routes import ops


def _advance(
    heads: tuple[Tensor, Tensor, Tensor],
    gates: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float,
    state: Tensor,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    a, b, a_log, dt_bias = gates
    qkv = torch.cat(heads, dim=1).flatten(1)
    state = state.contiguous()
    states = ops.DeltaNetStates(state, None, torch.arange(len(state), device=state.device))
    out = ops.advance_delta_net(qkv, a, b, None, a_log, dt_bias, cu_seqlens, states, scale=scale)
    return out, state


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
    cu_seqlens = torch.arange(len(q) + 1, device=q.device)
    return _advance((q, k, v), (a, b, A_log, dt_bias), scale, states[slots], cu_seqlens)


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
    # The op computes the gates itself, so it gets their inverses: of the softplus, and the sigmoid.
    a = torch.log(-torch.expm1(g)) - g
    zeros = g.new_zeros(g.shape[1])
    return _advance((q, k, v), (a, beta.logit(), zeros, zeros), scale, states[slots], cu_seqlens)
