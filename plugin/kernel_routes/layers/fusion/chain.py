"""One op for a chain of routed GEMMs, norms and activations, each fed by the one before.

Outside a CUDA graph, reaching a layer and finding its plan cost the host more than its launch. The
first input's layout decides all the others, so a chain does both once. Its kernels are the
layers' own, except where an activation is fused with its GEMM.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernel_routes.kernels.operands import as_rows
from kernel_routes.layers.keys import layer_of
from kernel_routes.layers.linear.layer import RoutedLinear
from kernel_routes.layers.norm.layer import RoutedActivation, RoutedNorm
from kernel_routes.ops import library

# A step takes a layer, its input, its weight or bias, and the residual. It returns the output and
# the residual. Chains of like layers share their steps, so a step must keep no layer.
Step = Callable[[Any, Tensor, Any, Any], Sequence[Any]]


def _unplanned_gemm(layer: RoutedLinear, x: Tensor, bias: Tensor | None, residual: Any) -> Any:
    """It may go to the engine, whose kernels expect the matrix that the graph had made of x."""
    return layer.output(as_rows(x), bias).view(*x.shape[:-1], layer.rows), residual


def _gemm_step(layer: RoutedLinear, x: Tensor, bias: Tensor | None) -> Step:
    plan = layer.find_plan(x, bias)
    if plan is None:
        return _unplanned_gemm

    def step(layer: RoutedLinear, x: Tensor, bias: Tensor | None, residual: Any) -> Any:
        return layer.run_plan(plan, x, bias), residual

    return step


def _norm_step(layer: RoutedNorm, x: Tensor, weight: Tensor, residual: Tensor) -> Step:
    needs_view = x.shape != residual.shape
    plan = layer.find_plan(x.view_as(residual) if needs_view else x, weight, residual)

    def step(layer: RoutedNorm, x: Tensor, weight: Tensor, residual: Tensor) -> Any:
        layer.calls += 1
        if needs_view:
            x = x.view_as(residual)
        return plan(x, weight, layer.eps, residual, layer.zero_centered)

    return step


def _activation_step(layer: RoutedActivation, x: Tensor) -> Step:
    plan = layer.find_plan(x)

    def step(layer: RoutedActivation, x: Tensor, _: None, residual: Any) -> Any:
        layer.calls += 1
        return plan(x, layer.gelu_tanh, None), residual

    return step


def _pass_on(layer: RoutedActivation, x: Tensor, _: None, residual: Any) -> Any:
    return x, residual


def _fused_steps(layer: RoutedLinear, following: Any, x: Tensor, bias: Tensor | None) -> list[Step]:
    """The steps of both layers if they can run as one kernel, and otherwise none."""
    if layer.fusion is None or layer.fusion.activation is not following:
        return []
    plan = layer.fusion.find_plan(x, bias)
    if plan is None:
        return []

    def step(layer: Any, x: Tensor, bias: Tensor | None, residual: Any) -> Any:
        return layer.fusion.run(plan, x, bias), residual

    return [step, _pass_on]


def _next_steps(layers: Sequence[Any], x: Tensor, operand: Any, residual: Any) -> list[Step]:
    """The step of the first of these layers, and that of the second if the two are fused."""
    layer = layers[0]
    if isinstance(layer, RoutedNorm):
        return [_norm_step(layer, x, operand, residual)]
    if isinstance(layer, RoutedActivation):
        return [_activation_step(layer, x)]
    following = layers[1] if len(layers) > 1 else None
    return _fused_steps(layer, following, x, operand) or [_gemm_step(layer, x, operand)]


def _run(
    x: Tensor, residual: Tensor | None, keys: list[Tensor], operands: list[Any], _: int
) -> list[Tensor]:
    layers = [layer_of(key) for key in keys]
    owner = tuple([layer.plan_key() for layer in layers])
    # A chain's plan is its list of steps. The first run fills it, as each layer's input appears.
    steps: list[Step] | None = library.find_plan(owner, (x, residual, *operands), list, ())
    if steps is None:
        steps = []
    for i, layer in enumerate(layers):
        if i == len(steps):
            steps += _next_steps(layers[i:], x, operands[i], residual)
        x, residual = steps[i](layer, x, operands[i], residual)
    return [x] if residual is None else [x, residual]


def _outputs(
    x: Tensor,
    residual: Tensor | None,
    keys: Sequence[Tensor],
    operands: Sequence[Tensor | None],
    columns: int,
) -> list[Tensor]:
    """Every norm adds the residual and takes its shape. A chain with no norm has no residual."""
    if residual is None:
        return [x.new_empty((*x.shape[:-1], columns))]
    return [x.new_empty((*residual.shape[:-1], columns)), x.new_empty(residual.shape)]


CHAIN_OP = library.register("routed_chain", _run, _outputs)
