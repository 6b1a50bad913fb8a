"""A mixture of gated experts, on plain or packed weights and at any batch size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats import stored
from kernel_routes.formats.stored import DTYPES, PLAIN, StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.moe import runtime
from kernel_routes.kernels.moe.expert_operands import ACTIVATIONS, Activation, Experts
from kernel_routes.kernels.moe.experts_sort import MOST_EXPERTS
from kernel_routes.kernels.moe.experts_tree import MOST_CHOICES
from kernel_routes.kernels.operands import Weight
from kernel_routes.ops import library
from kernel_routes.tiles import TILE_ROWS

_INTEGERS = (torch.int32, torch.int64)


def shape_unsupported_reason(w13: Sequence[int], w2: Sequence[int]) -> str | None:
    """Why weights of these shapes cannot be served, if they cannot."""
    if len(w2) != 3 or 0 in w2 or tuple(w13) != (w2[0], 2 * w2[2], w2[1]):
        return f"w13 and w2 must be [E, 2I, H] and [E, H, I], not {list(w13)} and {list(w2)}"
    if w2[1] % TILE_ROWS or w2[2] % TILE_ROWS:
        return f"the experts' widths, {w2[1]} and {w2[2]}, must be multiples of {TILE_ROWS}"
    if w2[0] > MOST_EXPERTS:
        return f"there must be at most {MOST_EXPERTS} experts, not {w2[0]}"
    return None


def _check(
    name: str, operand: Any, shape: Sequence[int], dtypes: Sequence[torch.dtype], x: Tensor
) -> None:
    if operand.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {operand.dtype}.")
    if tuple(operand.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {list(operand.shape)}; expected {list(shape)}.")
    if operand.device != x.device:
        raise ValueError(f"{name} is on {operand.device}, but x is on {x.device}.")


def _check_weights(x: Tensor, w13: Weight, w2: Weight) -> None:
    for name, weight in (("w13", w13), ("w2", w2)):
        if not isinstance(weight, Weight):
            raise TypeError(f"{name} must be a tensor or packed, not a {type(weight).__name__}.")
        _check(name, weight, weight.shape, [x.dtype], x)
    if reason := shape_unsupported_reason(w13.shape, w2.shape):
        raise ValueError(f"These experts cannot be served: {reason}.")


def _call(*arguments: Any) -> Experts:
    """A plan takes the activation as four scalars, which its key can hold."""
    *tensors, name, alpha, beta, limit, scale, segments, fp32 = arguments
    return Experts._make((*tensors, Activation(name, alpha, beta, limit), scale, segments, fp32))


def _outputs(*arguments: Any) -> Tensor:
    call = _call(*arguments)
    x, w13, w2, topk_weights, ids, expert_map, w13_bias, w2_bias, activation, *_ = call
    _check_weights(x, w13, w2)
    if x.ndim != 2 or ids.ndim != 2 or ids.shape[1] == 0:
        shapes = f"{list(x.shape)} and {list(ids.shape)}"
        raise ValueError(f"x and topk_ids must be [tokens, H] and [tokens, top k], not {shapes}.")
    _check("x", x, (x.shape[0], w2.shape[1]), DTYPES, x)
    _check("topk_ids", ids, (x.shape[0], ids.shape[1]), _INTEGERS, x)
    _check("topk_weights", topk_weights, ids.shape, (torch.float32, x.dtype), x)
    if expert_map is not None:
        _check("expert_map", expert_map, (max(1, expert_map.numel()),), _INTEGERS, x)
    for name, bias, weight in (("w13_bias", w13_bias, w13), ("w2_bias", w2_bias, w2)):
        if bias is not None:
            _check(name, bias, weight.shape[:2], (torch.float32, x.dtype), x)
    if activation.name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation.name!r}.")
    if activation.name.startswith("gelu") and activation.alpha != 1:
        raise ValueError("alpha scales the sigmoid of SiLU, and GELU has none.")
    if not activation.limit > 0:
        raise ValueError(f"limit must be positive, not {activation.limit}.")
    if call.segments and ids.shape[1] > MOST_CHOICES:
        raise ValueError(f"A token may have up to {MOST_CHOICES} experts, not {ids.shape[1]}.")
    return x.new_empty(x.shape, dtype=torch.float32 if call.fp32 else x.dtype)


def _prepare(_: Tensor, *arguments: Any) -> library.Fill:
    call = _call(*arguments)
    for weight in (call.w13, call.w2):
        if isinstance(weight, StoredWeight):
            operands.check_buffer(weight)
        elif not weight.is_contiguous() or weight.data_ptr() % 16:
            raise ValueError("Plain experts must be contiguous, and start on a 16-byte boundary.")
    fill = runtime.prepare(devices.index_of(call.x), call)
    return lambda out, *arguments: fill(out, _call(*arguments))


plan = library.planner(_outputs, _prepare)
_planned = library.PlannedOp(plan)


def _from_flat(
    x: Tensor, w13: Tensor, w2: Tensor, formats: Sequence[int], shape: Sequence[int], *rest: Any
) -> tuple[Any, ...]:
    """The op takes each weight as a tensor or as bytes, their formats' numbers, and w2's shape."""
    experts, hidden, inner = shape
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    weights = [
        data if number == PLAIN else stored.format_of(int(number))(data, size, None, x.dtype)
        for data, number, size in zip((w13, w2), formats, shapes, strict=True)
    ]
    return x, *weights, *rest


def _fake(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    formats: Sequence[int],
    shape: Sequence[int],
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    activation: str,
    alpha: float,
    beta: float,
    limit: float,
    scale: float,
    segments: int,
    fp32: bool,
) -> Tensor:
    tensors = topk_weights, topk_ids, expert_map, w13_bias, w2_bias
    scalars = activation, alpha, beta, limit, scale, segments, fp32
    return _outputs(*_from_flat(x, w13, w2, formats, shape, *tensors, *scalars))


_OP = library.register("fused_experts", lambda *flat: _planned.run(*_from_flat(*flat)), _fake)


def _readable(weight: Weight) -> Weight:
    """A kept unpacked weight is right even where the packed one is out of date."""
    if isinstance(weight, StoredWeight) and weight.original is not None:
        return weight.original
    return weight


def run(call: Experts) -> Tensor:
    x = call.x
    w13, w2 = _readable(call.w13), _readable(call.w2)
    tensors = call.topk_weights, call.topk_ids, call.expert_map, call.w13_bias, call.w2_bias
    rest = *tensors, *call.activation, call.scale, call.segments, call.fp32
    out: Tensor = _planned.try_eager(x, w13, w2, *rest)
    if out is None:
        _check_weights(x, w13, w2)  # A weight's bytes do not say what they were packed from.
        data = [w if isinstance(w, Tensor) else w.data for w in (w13, w2)]
        formats = [PLAIN if isinstance(w, Tensor) else w.format_number for w in (w13, w2)]
        out = _OP(x, *data, formats, w2.shape, *rest)
    return out


def fused_experts(
    x: Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    *,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    scale: float = 1.0,
) -> Tensor:
    """For each token, `scale` times the weighted sum of its experts' outputs.

    x is [tokens, H]. w13 is [E, 2I, H], gate rows and then up rows, and w2 is [E, H, I]; each is
    plain or packed, with equal bits. `expert_map` takes an id to its place in the weights. An id
    that names no expert there, such as -1, adds nothing. A token's bits do not depend on the batch.

    An expert computes w2 @ (f(min(gate, limit)) * (clamp(up, -limit, limit) + beta)). f is "gelu",
    "gelu_tanh" or "silu", which is g * sigmoid(alpha * g). "silu_then_clamp" limits f's result
    instead of its input.
    """
    tensors = x, w13, w2, topk_weights, topk_ids, expert_map, w13_bias, w2_bias
    return run(Experts(*tensors, Activation.of(activation, alpha, beta, limit), float(scale)))
