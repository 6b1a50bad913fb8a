"""The plugin's gated delta net, without its convolution."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes import ops
from kernel_routes.validate.suite.solutions.gdn_inputs import Sequences, Step


def _advance(
    batch: Step | Sequences, gates: tuple[Tensor, Tensor, Tensor, Tensor], cu_seqlens: Tensor
) -> tuple[Tensor, Tensor]:
    a, b, a_log, dt_bias = gates
    qkv = torch.cat((batch.q, batch.k, batch.v), dim=1).flatten(1)
    slots = torch.arange(len(batch.state), device=qkv.device)
    states = ops.DeltaNetStates(batch.state, None, slots)
    out = ops.advance_delta_net(
        qkv, a, b, None, a_log, dt_bias, cu_seqlens, states, scale=batch.scale
    )
    return out, batch.state


def decode(*inputs: Any) -> tuple[Tensor, Tensor]:
    step = Step.of(inputs)
    cu_seqlens = torch.arange(len(step.q) + 1, device=step.q.device)
    return _advance(step, (step.a, step.b, step.a_log, step.dt_bias), cu_seqlens)


def prefill(*inputs: Any) -> tuple[Tensor, Tensor]:
    batch = Sequences.of(inputs)
    # The op computes the gates itself, so it gets their inverses: of the softplus, and the sigmoid.
    a = torch.log(-torch.expm1(batch.g)) - batch.g
    zeros = a.new_zeros(a.shape[1])
    return _advance(batch, (a, batch.beta.logit(), zeros, zeros), batch.cu_seqlens)
