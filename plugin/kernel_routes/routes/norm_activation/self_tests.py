"""The self-check of norm-activation."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from kernel_routes import ops
from kernel_routes.autotune import scratch, self_check
from kernel_routes.cuda import device as devices
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels.gemm import heuristics, runtime
from kernel_routes.kernels.norm.act_and_mul import Activation

EPS = 1e-6
_TOKENS, _INNER = 5, 1544
_FEWER_ROWS, _MOST_TOKENS = 2 * 208, 300  # Neither fills its last block.


def torch_norm(x: Tensor, weight: Tensor, zero_centered: bool = False) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)
    return (wide * scale * (weight.to(wide.dtype) + zero_centered)).to(x.dtype)


def norm(device: torch.device, columns: int, dtype: torch.dtype, zero_centered: bool) -> None:
    weight = scratch.values(device, dtype, columns)
    x, residual = scratch.values(device, dtype, 2, _TOKENS, columns, scale=3)
    what = f"a norm of {columns} columns"
    total = x + residual
    alone = ops.rms_norm(x, weight, EPS, zero_centered=zero_centered)
    self_check.require_close(what, alone, torch_norm(x, weight, zero_centered))
    out, added = ops.rms_norm(x, weight, EPS, residual, zero_centered=zero_centered)
    self_check.require_close(what, out, torch_norm(total, weight, zero_centered))
    self_check.require_close(f"the residual of {what}", added, total)


def _by_torch(x: Tensor, gelu_tanh: bool) -> Tensor:
    gate, up = x.float().chunk(2, dim=1)
    return (gelu(gate, approximate="tanh") if gelu_tanh else silu(gate)) * up


def activation(device: torch.device, dtype: torch.dtype, gelu_tanh: bool) -> None:
    x = scratch.values(device, dtype, _TOKENS, 2 * _INNER)
    ours = ops.gelu_tanh_and_mul(x) if gelu_tanh else ops.silu_and_mul(x)
    self_check.require_close("the gated activation", ours, _by_torch(x, gelu_tanh))


def activated_gemm(
    device: torch.device,
    shape: tuple[int, int],
    dtype: torch.dtype,
    segments: int | None,
    kind: Activation,
) -> None:
    """The kernels are chosen for the real sizes, and then run on fewer rows and tokens."""
    rows, columns = _FEWER_ROWS, shape[1]
    plain = scratch.weight(device, dtype, rows, columns)
    bias = scratch.values(device, dtype, rows)
    if (index := devices.index_of(plain)) is None:  # The CPU has no such kernel.
        return
    packed = self_check.stored(PackedWeight, plain, keep_original=False)
    full_size = dataclasses.replace(packed, shape=shape)
    batches = heuristics.activated_choices(devices.gpu(index), full_size, segments)
    for choice, batch in batches.items():
        x = scratch.values(device, dtype, min(len(batch), _MOST_TOKENS), columns)
        out = x.new_full((len(x), rows // 2), math.nan)
        fill = runtime.prepare_activated(index, x, packed, kind, choice)
        fill(x, packed, bias, out)
        what = f"{shape[0]} x {columns} with its activation, at {len(x)} tokens ({choice})"
        stock = _by_torch(linear(x, plain, bias), kind is Activation.GELU_TANH)
        self_check.require_close(what, out, stock)
