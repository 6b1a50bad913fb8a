"""The self-check of norm-activation."""

import torch
from torch.nn.functional import gelu, silu

from kernel_routes import ops
from kernel_routes.calibration import scratch, self_check
from kernel_routes.routes.norm_activation.check import EPS, torch_norm

_TOKENS, _INNER = 5, 1544


def norm(device: torch.device, columns: int, dtype: torch.dtype, zero_centered: bool) -> None:
    weight = scratch.values(device, dtype, columns)
    x, residual = scratch.values(device, dtype, 2, _TOKENS, columns, scale=3)
    what, total = f"a norm of {columns} columns", x + residual
    alone = ops.rms_norm(x, weight, EPS, zero_centered=zero_centered)
    self_check.require_close(what, alone, torch_norm(x, weight, zero_centered))
    out, added = ops.rms_norm(x, weight, EPS, residual, zero_centered=zero_centered)
    self_check.require_close(what, out, torch_norm(total, weight, zero_centered))
    self_check.require_close(f"the residual of {what}", added, total)


def activation(device: torch.device, dtype: torch.dtype, gelu_tanh: bool) -> None:
    x = scratch.values(device, dtype, _TOKENS, 2 * _INNER)
    gate, up = x.float().chunk(2, dim=1)
    ours = ops.gelu_tanh_and_mul(x) if gelu_tanh else ops.silu_and_mul(x)
    stock = (gelu(gate, approximate="tanh") if gelu_tanh else silu(gate)) * up
    self_check.require_close("the gated activation", ours, stock)
