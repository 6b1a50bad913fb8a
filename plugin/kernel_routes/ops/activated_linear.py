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


def _apart(
    x: Tensor, weight: StoredWeight, bias: Tensor | None, segments: int | None, gelu_tanh: bool
) -> library.Run:
    gemm = linear.plan(x, (weight,), bias, (False,), segments, False)
    activate = activations.plan(x.new_empty((*x.shape[:-1], weight.shape[0])), gelu_tanh, None)
    return lambda x, weights, bias: [activate(gemm(x, weights, bias)[0], gelu_tanh, None)]


def plan(
    x: Tensor,
    weights: tuple[StoredWeight],
    bias: Tensor | None,
    segments: int | None,
    activation: Activation,
) -> library.Run:
    """Like a GEMM's, it takes x, `(weight,)` and the bias, and returns a list."""
    (weight,), device, choice = weights, devices.index_of(x), None
    operands.check_gemm(x, weight, bias)
    operands.check_buffer(weight)
    if device is not None and x.numel() and (bias is None or bias.is_contiguous()):
        choice = heuristics.choose_activated(devices.gpu(device), as_rows(x), weight, segments)
    if device is None or choice is None:
        return _apart(x, weight, bias, segments, activation is Activation.GELU_TANH)
    fill = runtime.prepare_activated(device, as_rows(x), weight, activation, choice)
    shape = *x.shape[:-1], weight.shape[0] // 2
    allocate = operands.allocator(torch.empty(shape, dtype=x.dtype, device="meta"))

    def run(x: Tensor, weights: tuple[StoredWeight], bias: Tensor | None) -> list[Tensor]:
        outs = allocate(x)
        fill(as_rows(x), weights[0], bias, outs[0])
        return outs

    return run


_plans = library.Plans(plan)


def layer_plan(
    x: Tensor,
    weight: operands.Weight,
    bias: Tensor | None,
    segments: int | None,
    activation: Activation,
) -> library.Run | None:
    """As `linear.layer_plan`."""
    if (form := linear.gemm_plan_key(weight, False, segments)) is None:
        return None
    return _plans.for_layer((form, activation), (x, bias), x, (weight,), bias, segments, activation)
