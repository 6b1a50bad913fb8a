"""One call of a gated delta net, and its checks."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.kernels.operands import check_input, check_operand

NORM_EPS = 1e-6
_INTEGERS = (torch.int32, torch.int64)


class Call(NamedTuple):
    """ops/gated_delta_net.py describes the fields."""

    qkv: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor | None
    a_log: Tensor
    dt_bias: Tensor
    cu_seqlens: Tensor
    head_size: int
    scale: float
    recurrent_states: Tensor | None = None
    conv_states: Tensor | None = None
    slots: Tensor | None = None
    has_initial_state: Tensor | None = None
    checkpoint_offsets: Tensor | None = None
    checkpoint_slots: Tensor | None = None
    padding_slot: int = -1

    @property
    def sequences(self) -> int:
        return len(self.cu_seqlens) - 1

    @property
    def value_heads(self) -> int:
        return self.a.shape[1]

    @property
    def key_heads(self) -> int:
        return (self.qkv.shape[1] // self.head_size - self.value_heads) // 2

    @property
    def differentiable(self) -> list[Tensor]:
        """In the order in which their gradients are returned."""
        operands = [self.qkv, self.a, self.b, self.a_log, self.dt_bias]
        return operands if self.conv_weight is None else [*operands, self.conv_weight]

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.qkv.shape[0], self.value_heads, self.head_size


def locate_tokens(call: Call) -> tuple[Tensor, Tensor]:
    """Each token's int32 position in its sequence, or -1 for padding, and that sequence's end."""
    tokens = len(call.qkv)
    starts = call.cu_seqlens.long().clamp(0, tokens)
    token = torch.arange(tokens, device=starts.device)
    following = torch.bucketize(token, starts, right=True)
    is_padding = (following == 0) | (following == len(starts))
    positions = (token - starts[following - 1]).masked_fill(is_padding, -1)
    return positions.int(), starts[following.clamp(max=call.sequences)]


def _check(
    name: str, x: object, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], qkv: Tensor
) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}.")
    if x.shape != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected {list(shape)}.")
    if x.device != qkv.device:
        raise ValueError(f"{name} is on {x.device}, but qkv is on {qkv.device}.")


def _check_heads(call: Call) -> None:
    if call.qkv.ndim != 2 or call.a.ndim != 2:
        raise ValueError("qkv, a and b must be matrices with a row for each token.")
    channels = call.qkv.shape[1]
    if (
        call.head_size < 1
        or not 0 < call.key_heads <= call.value_heads
        or call.value_heads % call.key_heads
        or channels != (2 * call.key_heads + call.value_heads) * call.head_size
    ):
        raise ValueError(
            f"{channels} channels are not q, k and v in heads of {call.head_size}, with "
            f"{call.value_heads} value heads shared evenly among the key heads."
        )


def _check_states(call: Call, recurrent_states: Tensor) -> None:
    qkv = call.qkv
    pool_slots = recurrent_states.shape[:1]
    shape = *pool_slots, call.value_heads, call.head_size, call.head_size
    _check("The recurrent state", recurrent_states, shape, (torch.float32,), qkv)
    if call.conv_weight is not None and call.conv_states is not None:
        shape = *pool_slots, qkv.shape[1], call.conv_weight.shape[1] - 1
        _check("The convolution state", call.conv_states, shape, (qkv.dtype,), qkv)
    elif call.conv_weight is not None or call.conv_states is not None:
        raise ValueError("Pass both the convolution's weight and its state, or neither.")
    if (call.checkpoint_offsets is None) != (call.checkpoint_slots is None):
        raise ValueError("Pass both checkpoint_offsets and checkpoint_slots, or neither.")
    _check("slots", call.slots, (call.sequences,), _INTEGERS, qkv)
    vectors = (
        ("has_initial_state", call.has_initial_state, (torch.bool, *_INTEGERS)),
        ("checkpoint_offsets", call.checkpoint_offsets, (torch.bool, *_INTEGERS)),
        ("checkpoint_slots", call.checkpoint_slots, _INTEGERS),
    )
    for name, vector, dtypes in vectors:
        if vector is not None:
            _check(name, vector, (call.sequences,), dtypes, qkv)


def check(call: Call) -> None:
    qkv = call.qkv
    check_input(qkv)
    _check_heads(call)
    floats = qkv.dtype, torch.float32
    _check("a", call.a, call.out_shape[:2], floats, qkv)
    _check("b", call.b, call.out_shape[:2], floats, qkv)
    _check("a_log", call.a_log, (call.value_heads,), floats, qkv)
    _check("dt_bias", call.dt_bias, (call.value_heads,), floats, qkv)
    if call.conv_weight is not None:
        shape = qkv.shape[1], *call.conv_weight.shape[-1:]
        check_operand("conv_weight", call.conv_weight, shape, qkv)
        if call.conv_weight.numel() == 0:
            raise ValueError("conv_weight has no taps. For no convolution, pass None.")
    entries = call.cu_seqlens.numel() if isinstance(call.cu_seqlens, Tensor) else 0
    _check("cu_seqlens", call.cu_seqlens, (max(entries, 1),), _INTEGERS, qkv)
    if call.recurrent_states is not None:
        _check_states(call, call.recurrent_states)
