"""Inputs of a gated delta net, and its definition in float64."""

import itertools
from typing import NamedTuple

import torch
from torch.nn import functional

from kernel_routes.ops.gated_delta_net import DeltaNetStates
from support.tensors import gaussian


class Inputs(NamedTuple):
    qkv: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    conv_weight: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor

    def rows(self, rows):
        return self._replace(qkv=self.qkv[rows], a=self.a[rows], b=self.b[rows])


def inputs(tokens, key_heads=1, value_heads=2, size=128, device="cpu", dtype=torch.bfloat16):
    """Views of wider projections, as in an engine. The heads forget at very different rates."""
    channels = (2 * key_heads + value_heads) * size
    options = {"device": device, "dtype": dtype}
    qkvz = gaussian(tokens, channels + value_heads * size, **options)
    b, a = gaussian(tokens, 2 * value_heads, scale=2, seed=1, **options).chunk(2, dim=1)
    conv_weight = gaussian(channels, 4, scale=0.5, seed=2, **options)
    a_log = torch.linspace(-5, 1, value_heads, device=device)
    dt_bias = gaussian(value_heads, seed=3, **options)
    return Inputs(qkvz[:, :channels], a, b, conv_weight, a_log, dt_bias)


def starts(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def pools(x, pool_slots, slots, *, channels_first=True, **fields):
    """Both states share a page for each slot, as in vLLM. They start as NaN."""
    heads, channels, device = x.a.shape[1], x.qkv.shape[1], x.qkv.device
    pages = torch.full((pool_slots, channels * 3 + heads * 128 * 128 * 2), -1, dtype=torch.int16)
    conv, recurrent = pages.to(device).tensor_split([channels * 3], dim=1)
    conv = conv.view(x.qkv.dtype)
    conv = conv.unflatten(1, (-1, 3)) if channels_first else conv.unflatten(1, (3, -1)).mT
    recurrent = recurrent.view(torch.float32).unflatten(1, (heads, 128, 128))
    states = DeltaNetStates(recurrent, conv, torch.tensor(slots, device=device))
    return with_vectors(states, **fields)


def with_vectors(states, **fields):
    device = states.recurrent.device
    return states._replace(**{name: torch.tensor(x, device=device) for name, x in fields.items()})


def exact(x, lengths, size=128):
    """The outputs, and each sequence's last recurrent state."""
    qkv, a, b, weight, a_log, dt_bias = (each if each is None else each.double() for each in x)
    value_heads = a.shape[1]
    key_heads = (qkv.shape[1] // size - value_heads) // 2
    decay = torch.exp(-a_log.exp() * functional.softplus(a + dt_bias, threshold=100))
    outs, states = [], []
    for first, end in itertools.pairwise(starts(lengths).tolist()):
        mixed = qkv[first:end]
        if weight is not None:
            padded = functional.pad(mixed.T, (weight.shape[1], 0))
            mixed = functional.conv1d(padded, weight[:, None], groups=len(weight))[:, 1:]
            mixed = functional.silu(mixed).T
        heads = mixed.unflatten(1, (-1, size))
        q, k, v = heads.split([key_heads, key_heads, value_heads], dim=1)
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        q, k = (each.repeat_interleave(value_heads // key_heads, dim=1) for each in (q, k))
        state = qkv.new_zeros(value_heads, size, size)
        for t in range(end - first):
            state = state * decay[first + t, :, None, None]
            error = v[t] - torch.einsum("hvk,hk->hv", state, k[t])
            state = state + torch.einsum("h,hv,hk->hvk", b[first + t].sigmoid(), error, k[t])
            outs.append(torch.einsum("hvk,hk->hv", state, q[t]) / size**0.5)
        states.append(state)
    return torch.stack(outs), torch.stack(states)
