"""The gated delta net as GEMMs over chunks of tokens, in torch. It gives the CPU's gradients.

Within a chunk, the updates u solve a triangular system, and the state at its end is an affine
function of the state at its start. So all chunks are prepared at once, and the only sequential work
is one batched GEMM for each chunk, in each direction. Packed sequences share chunks: nothing decays
into another sequence, wherever it begins.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from kernel_routes.kernels.gdn.operands import NORM_EPS, Call, locate_tokens

_CHUNK = 64
_MOST_HEAD_TOKENS = 1 << 17  # In one pass, which then holds about 2 GiB.


class _AffineScan(torch.autograd.Function):
    """states[0] = 0, and states[i + 1] = transitions[i] @ states[i] + additions[i]."""

    @staticmethod
    def forward(ctx: Any, transitions: Tensor, additions: Tensor) -> Tensor:
        states = additions.roll(1, dims=0)
        states[0] = 0
        each = states.unbind()
        for transition, state, following in zip(transitions, each, each[1:], strict=False):
            following.baddbmm_(transition, state)
        ctx.save_for_backward(transitions, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_states: Tensor) -> tuple[Tensor, Tensor]:
        transitions, states = ctx.saved_tensors
        of_additions = of_states.roll(-1, dims=0)
        of_additions[-1] = 0
        each = of_additions.unbind()
        steps = list(zip(each, transitions.mT[1:], each[1:], strict=False))
        for gradient, transposed, following in reversed(steps):
            gradient.baddbmm_(transposed, following)
        return of_additions @ states.mT, of_additions


def _in_chunks(x: Tensor) -> Tensor:
    """[tokens, key heads, group, size] -> [chunks, key heads, group, token, size]"""
    padded: Tensor = functional.pad(x, (0, 0, 0, 0, 0, 0, 0, -len(x) % _CHUNK))
    return padded.reshape(-1, _CHUNK, *x.shape[1:]).permute(0, 2, 3, 1, 4).contiguous()


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, sequence: Tensor
) -> Tensor:
    """All are in chunks, and `sequence` numbers each token's sequence."""
    since_start = log_decay.cumsum(3)
    is_visible = (sequence == sequence.mT).tril()
    between = (since_start - since_start.mT).masked_fill(~is_visible, -torch.inf).exp()
    from_start = since_start.exp() * (sequence == sequence[..., -1:, :].roll(1, dims=0))
    to_end = between[..., -1:, :].mT

    # u = new_values - recall @ state, where the state is [key column, value column].
    identity = torch.eye(_CHUNK, dtype=q.dtype, device=q.device)
    system = beta * between * (k @ k.mT)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    inverse = inverse * beta.mT
    new_values = inverse @ v
    recall = (inverse * from_start.mT) @ k

    written = (k * to_end).mT
    kept = torch.eye(k.shape[-1], dtype=q.dtype, device=q.device) * from_start[..., -1:, :]
    transitions = kept - written @ recall
    additions = written @ new_values
    states = _AffineScan.apply(transitions.flatten(1, 2), additions.flatten(1, 2))
    states = states.view_as(additions)

    updates = new_values - recall @ states
    out: Tensor = (q * from_start) @ states + (between * (q @ k.mT)) @ updates
    return out


def _convolve(x: Tensor, weight: Tensor, position: Tensor) -> Tensor:
    """With SiLU. x is [tokens, key heads, group, size], and weight [those three, taps]."""
    sums = x * weight[..., -1]
    for back in range(1, weight.shape[-1]):
        earlier = x.roll(back, dims=0).where(position >= back, 0)
        sums = torch.addcmul(sums, earlier, weight[..., -1 - back])
    return functional.silu(sums)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + NORM_EPS)


def _by_key_head(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    """Views of q, k and v, with the channels in `dim` split into [key heads, group, size]."""
    key_channels = call.key_heads * call.head_size
    parts = x.split([key_channels, key_channels, call.value_heads * call.head_size], dim=dim)
    return [part.unflatten(dim, (call.key_heads, -1, call.head_size)) for part in parts]


def _views(call: Call, heads: slice, tensors: list[Tensor]) -> list[Tensor]:
    """Some key heads' share of qkv, a, b, a_log, dt_bias and perhaps the convolution's weight."""
    qkv, conv_weight = tensors[0], tensors[5:]
    views = [part[:, heads] for part in _by_key_head(call, qkv, 1)]
    views += [x.unflatten(-1, (call.key_heads, -1, 1))[..., heads, :, :] for x in tensors[1:5]]
    for weight in conv_weight:
        views += [part[heads] for part in _by_key_head(call, weight, 0)]
    return views


def _forward(operands: list[Tensor], scale: float, sequence: Tensor, position: Tensor) -> Tensor:
    q, k, v, a, b, a_log, dt_bias, *conv_weights = operands
    if conv_weights:
        pairs = zip((q, k, v), conv_weights, strict=True)
        q, k, v = (_convolve(x, weight, position) for x, weight in pairs)
    log_decay = -a_log.exp() * functional.softplus(a + dt_bias)
    inputs = _unit(q) * scale, _unit(k), v, log_decay, b.sigmoid(), sequence
    return _delta_rule(*map(_in_chunks, inputs))


def gradients(call: Call, of_out: Tensor) -> list[Tensor]:
    """Those of `call.differentiable`, for a call with tokens."""
    tensors = call.differentiable
    results = [x.new_zeros(x.shape) for x in tensors]
    tokens = len(call.qkv)
    position, end = (each.view(-1, 1, 1, 1) for each in locate_tokens(call))
    is_padding = position < 0
    sequence = end.masked_fill(is_padding, 0)
    of_out = of_out.unflatten(1, (call.key_heads, -1)).masked_fill(is_padding, 0)

    group = call.value_heads // call.key_heads
    step = max(1, _MOST_HEAD_TOKENS // (tokens * group))
    for first in range(0, call.key_heads, step):
        heads = slice(first, first + step)
        operands = [view.detach().float() for view in _views(call, heads, tensors)]
        operands[:5] = [x.masked_fill(is_padding, 0) for x in operands[:5]]
        with torch.enable_grad(), torch.autocast(of_out.device.type, enabled=False):
            for operand in operands:
                operand.requires_grad_()
            out = _forward(operands, call.scale, sequence, position)
            found = torch.autograd.grad(out, operands, _in_chunks(of_out[:, heads]).float())
        for view, gradient in zip(_views(call, heads, results), found, strict=True):
            view.copy_(gradient)
    return results
