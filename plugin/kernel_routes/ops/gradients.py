"""What the ops with autograd share: autocast, and sums over tokens in a fixed order."""

import torch
from torch import Tensor

from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.operands import as_rows
from kernel_routes.ops.linear import gemms


def is_wanted(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)


def is_inference(*operands: Tensor | None) -> bool:
    """Whether neither autograd nor autocast has a part in a call."""
    return not (torch._C._is_any_autocast_enabled() or is_wanted(*operands))


def autocast(operand: Tensor) -> Tensor:
    """Under autocast, an operand as torch's own linear would take it."""
    kind = operand.device.type
    if (
        operand.dtype in (*DTYPES, torch.float32)
        and kind != "meta"
        and torch.is_autocast_enabled(kind)
    ):
        return operand.to(torch.get_autocast_dtype(kind))
    return operand


def sum_over_tokens(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right, in one ascending walk: no rank holds a subtree of the tokens."""
    left, right = as_rows(left), as_rows(right)
    if len(left) == 0:
        return left.new_zeros((left.shape[1], right.shape[1]))
    return gemms(left.T, [right.T], segments=1)[0]


def weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Laid out as the weight is, so that autograd keeps it with no copy."""
    if weight.stride(0) == 1 and weight.stride(1) != 1:
        return sum_over_tokens(x, gradient).T
    return sum_over_tokens(gradient, x)


def bias_gradient(gradient: Tensor) -> Tensor:
    return sum_over_tokens(gradient.new_ones((*gradient.shape[:-1], 1)), gradient)[0]
