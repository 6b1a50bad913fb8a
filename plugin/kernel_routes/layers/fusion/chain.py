"""One op for a chain of routed GEMMs, norms and activations, each fed by the one before.

Outside a CUDA graph, reaching a layer and finding its plan cost the host more than its launch. The
first input's layout decides all the others, so a chain does both once. Its kernels are the
layers', but for an activation that mlp.py has joined to its GEMM.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernel_routes.kernels.operands import as_rows
from kernel_routes.layers.keys import layer_of
from kernel_routes.layers.linear.layer import RoutedLinear
from kernel_routes.layers.norm.layer import RoutedActivation, RoutedNorm
from kernel_routes.ops import library

# From a layer, its input, its weight or bias, and the residual, to its output and the residual.
Step = Callable[[Any, Tensor, Any, Any], Sequence[Any]]


def _any_gemm(layer: RoutedLinear, x: Tensor, bias: Tensor | None, residual: Any) -> Any:
    """It may go to the engine, whose kernels expect the matrix that the graph had made of x."""
    return layer.output(as_rows(x), bias).view(*x.shape[:-1], layer.rows), residual


def _step_of(run: library.Run) -> Step:
    def step(layer: Any, x: Tensor, bias: Tensor | None, residual: Any) -> Any:
        layer.calls += 1
        return run(x, (layer.entry.stored,), bias)[0], residual

    return step


def _gemm(layer: RoutedLinear, x: Tensor, bias: Tensor | None, _: Any) -> Step:
    run = layer.bare_plan(x, bias)
    return _any_gemm if run is None else _step_of(run)


def _norm(layer: RoutedNorm, x: Tensor, weight: Tensor, residual: Tensor) -> Step:
    is_alike = x.shape == residual.shape
    run = layer.plan(x if is_alike else x.view_as(residual), weight, residual)

    def step(layer: RoutedNorm, x: Tensor, weight: Tensor, residual: Tensor) -> Any:
        layer.calls += 1
        x = x if is_alike else x.view_as(residual)
        return run(x, weight, layer.eps, residual, layer.zero_centered)

    return step


def _activation(layer: RoutedActivation, x: Tensor, *_: Any) -> Step:
    run = layer.plan(x)

    def step(layer: RoutedActivation, x: Tensor, _: None, residual: Any) -> Any:
        layer.calls += 1
        return run(x, layer.gelu_tanh, None), residual

    return step


def _activated_gemm(
    layer: RoutedLinear, x: Tensor, bias: Tensor | None, following: Any
) -> list[Step]:
    """The steps of both layers, if the first can do the work of the second."""
    if not isinstance(following, RoutedActivation) or following.source is not layer:
        return []
    if (run := layer.bare_plan(x, bias, following.kind)) is None:
        return []

    def pass_on(layer: RoutedActivation, x: Tensor, _: None, residual: Any) -> Any:
        layer.calls, layer.has_run_joined = layer.calls + 1, True
        return x, residual

    return [_step_of(run), pass_on]


_PLANNERS: dict[type, Callable[..., Step]] = {
    RoutedLinear: _gemm,
    RoutedNorm: _norm,
    RoutedActivation: _activation,
}


def _run(
    x: Tensor, residual: Tensor | None, keys: list[Tensor], operands: list[Any], _: int
) -> list[Tensor]:
    layers = [layer_of(key) for key in keys]
    forms = tuple([(type(layer), layer.form()) for layer in layers])
    steps: list[Step] = library.kept_list(forms, (x, residual, *operands))
    for i, layer in enumerate(layers):
        if i == len(steps) < len(layers) - 1:
            steps += _activated_gemm(layer, x, operands[i], layers[i + 1])
        if i == len(steps):
            steps.append(_PLANNERS[type(layer)](layer, x, operands[i], residual))
        x, residual = steps[i](layer, x, operands[i], residual)
    return [x] if residual is None else [x, residual]


def _outputs(
    x: Tensor,
    residual: Tensor | None,
    keys: Sequence[Tensor],
    operands: Sequence[Tensor | None],
    columns: int,
) -> list[Tensor]:
    """Every norm adds the residual, and takes its shape. There is none unless there is a norm."""
    if residual is None:
        return [x.new_empty((*x.shape[:-1], columns))]
    return [x.new_empty((*residual.shape[:-1], columns)), x.new_empty(residual.shape)]


CHAIN_OP = library.register("routed_chain", _run, _outputs)
