"""The gated delta net on the CPU, with the kernels' invariances and bits of its own."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kernel_routes.kernels.gdn.operands import NORM_EPS, Call
from kernel_routes.kernels.gemm.summation import padded_tree_sum


class _State(NamedTuple):
    recurrent: Tensor  # [value heads, value column, key column]
    history: Tensor  # The convolution's last inputs, as [tokens, channels].


def _convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """With SiLU. The first rows of `inputs` are history."""
    windows = inputs.float().unfold(0, weight.shape[1], 1)
    sums = padded_tree_sum((windows * weight.float()).movedim(2, 0))
    # Here and below through float64, since the last bit in FP32 depends on a value's place.
    return functional.silu(sums.double()).float()


def _unit(x: Tensor) -> Tensor:
    squares = padded_tree_sum((x * x).movedim(2, 0))
    return x * (squares + NORM_EPS).double().rsqrt().float()[..., None]


def _advance(call: Call, state: _State, tokens: slice, out: Tensor) -> _State:
    count = tokens.stop - tokens.start
    if count == 0:
        return state
    inputs = torch.cat((state.history, call.qkv[tokens]))
    mixed = inputs.float() if call.conv_weight is None else _convolve(inputs, call.conv_weight)
    heads = mixed.unflatten(1, (-1, call.head_size))
    q, k, v = heads.split([call.key_heads, call.key_heads, call.value_heads], dim=1)
    group = call.value_heads // call.key_heads
    q = (_unit(q) * call.scale).repeat_interleave(group, dim=1)
    k = _unit(k).repeat_interleave(group, dim=1)
    softplus = functional.softplus(call.a[tokens].double() + call.dt_bias.double())
    decay = (-call.a_log.double().exp() * softplus).exp().float()[..., None]
    beta = call.b[tokens].double().sigmoid().float()[..., None]

    # With the key columns first, which is what the sums run over.
    recurrent = state.recurrent.permute(2, 0, 1).contiguous()
    q, k = (x.transpose(1, 2)[..., None] for x in (q, k))
    for t in range(count):
        recurrent = recurrent * decay[t]
        update = beta[t] * (v[t] - padded_tree_sum(recurrent * k[t]))
        recurrent += update * k[t]
        out[tokens.start + t] = padded_tree_sum(recurrent * q[t])
    return _State(recurrent.permute(1, 2, 0), inputs[count:])


def _zero_state(call: Call) -> _State:
    shape = call.value_heads, call.head_size, call.head_size
    history = 0 if call.conv_weight is None else call.conv_weight.shape[1] - 1
    return _State(
        call.qkv.new_zeros(shape, dtype=torch.float32),
        call.qkv.new_zeros((history, call.qkv.shape[1])),
    )


def _is_padding(call: Call, slot: int) -> bool:
    return slot < 0 or slot == call.padding_slot


def _run_in_pool(call: Call, index: int, start: int, end: int, out: Tensor) -> None:
    assert call.slots is not None
    assert call.recurrent_states is not None
    recurrent_states, conv_states = call.recurrent_states, call.conv_states

    def save(state: _State, slot: int) -> None:
        recurrent_states[slot] = state.recurrent
        if conv_states is not None:
            conv_states[slot] = state.history.T

    slot = int(call.slots[index])
    if _is_padding(call, slot):
        return
    if slot >= len(recurrent_states):
        out[start:end] = torch.nan
        return
    state = _zero_state(call)
    if call.has_initial_state is None or call.has_initial_state[index]:
        history = state.history if conv_states is None else conv_states[slot].T
        state = _State(recurrent_states[slot].clone(), history)
    if call.checkpoint_offsets is not None and call.checkpoint_slots is not None:
        cut = start + int(call.checkpoint_offsets[index])
        target = int(call.checkpoint_slots[index])
        if start < cut <= end and not _is_padding(call, target) and target < len(recurrent_states):
            state = _advance(call, state, slice(start, cut), out)
            save(state, target)
            start = cut
    save(_advance(call, state, slice(start, end), out), slot)


def fill(out: Tensor, call: Call) -> None:
    out.zero_()
    starts = call.cu_seqlens.clamp(0, len(out)).tolist()
    for index, (start, end) in enumerate(itertools.pairwise(starts)):
        if start >= end:
            continue
        if call.slots is None:
            _advance(call, _zero_state(call), slice(start, end), out)
        else:
            _run_in_pool(call, index, start, end, out)
