"""An MLP's gate-and-up GEMM and its activation as one step, for the engines' layers."""

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import heuristics, runtime
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.kernels.operands import as_rows
from kernel_routes.ops import activation as activations
from kernel_routes.ops import library, linear


def _plan_unfused(
    x: Tensor, weight: StoredWeight, bias: Tensor | None, segments: int | None, gelu_tanh: bool
) -> library.Run:
    gemm = linear.plan(x, (weight,), bias, (False,), segments, False)
    example = x.new_empty((*x.shape[:-1], weight.shape[0]))
    activate = activations.plan(example, gelu_tanh, None)

    def run(x: Tensor, weights: tuple[StoredWeight], bias: Tensor | None) -> list[Tensor]:
        (gate_and_up,) = gemm(x, weights, bias)
        return [activate(gate_and_up, gelu_tanh, None)]

    return run


def plan(
    x: Tensor,
    weights: tuple[StoredWeight],
    bias: Tensor | None,
    segments: int | None,
    activation: Activation,
) -> library.Run:
    """Like a GEMM's plan, this one takes x, `(weight,)` and the bias, and returns a list."""
    (weight,) = weights
    device = devices.index_of(x)
    operands.check_gemm(x, weight, bias)
    operands.check_buffer(weight)
    choice = None
    if device is not None and x.numel() and (bias is None or bias.is_contiguous()):
        choice = heuristics.choose_activated(devices.gpu(device), as_rows(x), weight, segments)
    if device is None or choice is None:
        return _plan_unfused(x, weight, bias, segments, activation is Activation.GELU_TANH)
    fill = runtime.prepare_activated(device, as_rows(x), weight, activation, choice)
    shape = *x.shape[:-1], weight.shape[0] // 2
    allocate = operands.allocator(torch.empty(shape, dtype=x.dtype, device="meta"))

    def run(x: Tensor, weights: tuple[StoredWeight], bias: Tensor | None) -> list[Tensor]:
        outs = allocate(x)
        fill(as_rows(x), weights[0], bias, outs[0])
        return outs

    return run
