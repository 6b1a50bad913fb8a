"""A gated delta net, from its input projections to its gated norm, in one recurrent order.

A token's bits depend on its sequence so far and on its own heads. They do not depend on the batch,
on where the sequence was cut into calls, or on how many heads a rank holds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.kernels.gdn import backward, chunked, cpu, operands, runtime
from kernel_routes.kernels.gdn.heuristics import HEAD_SIZE
from kernel_routes.kernels.gdn.operands import Call
from kernel_routes.ops import gradients, library


class DeltaNetStates(NamedTuple):
    """An engine's pools of states, and where a batch's sequences are in them.

    Each vector has an entry for each sequence, in int32 or int64 and with any stride. Entries must
    fit in 32 bits. No two sequences may share a slot. One whose slot is negative or `padding_slot`
    gives zeros, and one whose slot is past the pool gives NaN. Neither changes a state, nor does an
    empty sequence.
    """

    recurrent: Tensor  # FP32 [slots, value heads, value column, key column]
    conv: Tensor | None  # [slots, channels, taps - 1], oldest first, with any strides
    slots: Tensor
    has_initial_state: Tensor | None = None  # Where zero, a sequence starts anew. None: nowhere.
    # After that many of this call's tokens, if any, both states are also saved in that slot.
    checkpoint_offsets: Tensor | None = None
    checkpoint_slots: Tensor | None = None
    padding_slot: int = -1


def _outputs(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor | None,
    a_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    head_size: int,
    scale: float,
) -> Tensor:
    call = Call(qkv, a, b, conv_weight, a_log, dt_bias, cu_seqlens, head_size, scale)
    operands.check(call)
    return qkv.new_empty(call.out_shape)


def _prepare(_: Tensor, *arguments: Any) -> library.Fill:
    call = Call(*arguments)
    device = devices.index_of(call.qkv)
    fill = cpu.fill if device is None else runtime.prepare(device, call)
    return lambda out, *arguments: fill(out, Call(*arguments))


_OP = library.prepared_op("gated_delta_net", _outputs, _prepare)


def _gradients(call: Call, of_out: Tensor) -> list[Tensor]:
    if len(of_out) == 0:
        return [torch.zeros_like(operand) for operand in call.differentiable]
    device = devices.index_of(of_out)
    if device is None:
        return chunked.gradients(call, of_out)
    return backward.gradients(device, call, of_out)


class _GatedDeltaNet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.sizes = arguments[-2:]
        ctx.save_for_backward(*arguments[:-2])
        out: Tensor = _OP(*arguments)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        call = Call(*ctx.saved_tensors, *ctx.sizes)
        of_qkv, of_a, of_b, of_a_log, of_dt_bias, *of_weight = _gradients(call, of_out)
        of_conv_weight = of_weight[0] if of_weight else None
        return of_qkv, of_a, of_b, of_conv_weight, of_a_log, of_dt_bias, None, None, None


def gated_delta_net(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor | None,
    a_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    *,
    head_size: int = HEAD_SIZE,
    scale: float | None = None,
) -> Tensor:
    """Whole sequences, with autograd. Returns [tokens, value heads, head size].

    A row of `qkv` holds the heads of q, of k and of v. They pass a causal convolution by
    `conv_weight` [channels, taps] and SiLU, unless it is None. q and k are then brought to unit
    length, and q is multiplied by `scale`, by default head_size ** -0.5. With `a` and `b` of
    [tokens, value heads], the decay is exp(-exp(a_log) * softplus(a + dt_bias)), and beta is
    sigmoid(b). These four may be in FP32. Only the result is rounded to 16 bits.

    Sequence i is tokens cu_seqlens[i] to cu_seqlens[i + 1], and tokens in none give zeros. A GPU
    needs heads of 128 and four taps.
    """
    scale = head_size**-0.5 if scale is None else float(scale)
    tensors = [qkv, a, b, conv_weight, a_log, dt_bias]
    out: Tensor
    if gradients.is_inference(*tensors):
        out = _OP(*tensors, cu_seqlens, head_size, scale)
    else:
        tensors = [None if x is None else gradients.autocast(x) for x in tensors]
        out = _GatedDeltaNet.apply(*tensors, cu_seqlens, head_size, scale)
    return out


def _plan_with_states(out: Tensor, *arguments: Any) -> Callable[..., object]:
    call = Call(*arguments)
    operands.check(call)
    if (out.shape, out.dtype, out.device) != (call.out_shape, call.qkv.dtype, call.qkv.device):
        raise ValueError(f"out must be like qkv, with shape {list(call.out_shape)}.")
    if not out.is_contiguous() or out.data_ptr() % 16:
        raise ValueError("out must be dense, and aligned to 16 bytes.")
    if len(out) == 0:
        return lambda *_: None
    return _prepare(out, *arguments)


_WITH_STATES = library.PlannedOp(_plan_with_states)


@torch.no_grad()
def advance_delta_net(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor | None,
    a_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    states: DeltaNetStates,
    *,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`gated_delta_net` on the next tokens of sequences whose states it updates in place.

    It is for inference, and may be captured in a CUDA graph. Under torch.compile, call it from
    inside an opaque op, as the engines call their attention.
    """
    head_size = states.recurrent.shape[-1]
    scale = head_size**-0.5 if scale is None else float(scale)
    if out is None:
        out = qkv.new_empty((*a.shape, head_size))
    arguments = qkv, a, b, conv_weight, a_log, dt_bias, cu_seqlens, head_size, scale
    _WITH_STATES.run(out, *arguments, *states)
    return out
