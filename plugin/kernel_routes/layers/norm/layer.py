"""A routed norm or activation, and the ops through which an engine's graph reaches it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.norm import act_and_mul, rms_norm
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.layers.linear.layer import RoutedLinear
from kernel_routes.ops import activation, library, norm

_ATTRIBUTE = "_kernel_routes_norm_activation"


class RoutedLayer:
    """It holds no copy of a weight, so updates and sleep need no care."""

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.module, self.dtype, self.calls = module, dtype, 0
        self.key = new_key(self, device)
        setattr(module, _ATTRIBUTE, self)

    def takes(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype == self.dtype


class RoutedNorm(RoutedLayer):
    def __init__(self, module: Any, device: torch.device, eps: float, zero_centered: bool) -> None:
        super().__init__(module, module.weight.dtype, device)
        self.eps, self.zero_centered = eps, zero_centered

    def kernel_spec(self) -> KernelSpec:
        return rms_norm.kernel_spec(self.dtype, len(self.module.weight))

    def form(self) -> object:
        return self.eps, self.zero_centered

    def plan(self, x: Tensor, weight: Tensor, residual: Tensor | None) -> library.Run:
        """It takes the op's arguments, with these layouts and this `form`."""
        arguments = x, weight, self.eps, residual, self.zero_centered
        return norm.layer_plan(self.form(), (x, weight, residual), *arguments) or norm.inference

    def run(self, x: Tensor, weight: Tensor, residual: Tensor | None) -> list[Tensor]:
        self.calls += 1
        run = self.plan(x, weight, residual)
        outs: list[Tensor] = run(x, weight, self.eps, residual, self.zero_centered)
        return outs

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,  # SGLang's.
    ) -> Tensor | tuple[Tensor, Tensor] | None:
        """What the module returns, or None if this call is the engine's."""
        if residual is not None and post_residual_addition is not None:
            residual = residual + post_residual_addition
        weight = self.module.weight
        if not self.takes(x) or weight.dtype != self.dtype or x.shape[-1:] != weight.shape:
            return None
        if residual is not None and not (self.takes(residual) and residual.shape == x.shape):
            return None
        if torch.compiler.is_compiling():
            outs = NORM_OP(x, weight, residual, self.key)
        else:
            outs = self.run(x, weight, residual)
        out: Tensor = outs[0]
        return out if residual is None else (out, outs[1])


class RoutedActivation(RoutedLayer):
    def __init__(
        self, module: Any, dtype: torch.dtype, device: torch.device, gelu_tanh: bool
    ) -> None:
        super().__init__(module, dtype, device)
        self.gelu_tanh = gelu_tanh
        self.kind = Activation.GELU_TANH if gelu_tanh else Activation.SILU
        self.source: RoutedLinear | None = None  # A GEMM that can end in this activation.
        self.has_run_joined = False
        self.done: Tensor | None = None  # What that has just made, in an MLP that is not compiled.

    def kernel_spec(self) -> KernelSpec:
        return act_and_mul.kernel_spec(self.dtype, gelu_tanh=self.gelu_tanh)

    def form(self) -> object:
        return self.gelu_tanh, self.source is None

    def plan(self, x: Tensor) -> library.Run:
        """As a norm's."""
        run = activation.layer_plan(self.form(), (x,), x, self.gelu_tanh, None)
        return run or activation.inference

    def run(self, x: Tensor) -> Tensor:
        self.calls += 1
        out: Tensor = self.plan(x)(x, self.gelu_tanh, None)
        return out

    def _is_done(self, x: Tensor) -> bool:
        """Transformers' layers give it a batch dimension on the way."""
        done = self.done
        return done is not None and (x.data_ptr(), x.size(-1)) == (done.data_ptr(), done.size(-1))

    def forward(self, x: Tensor) -> Tensor | None:
        if not torch.compiler.is_compiling() and self._is_done(x):
            self.done = None
            return x
        if not self.takes(x):
            return None
        out: Tensor = ACTIVATION_OP(x, self.key) if torch.compiler.is_compiling() else self.run(x)
        return out


def _normed(x: Tensor, weight: Tensor, residual: Tensor | None, key: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


def _activated(x: Tensor, key: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


NORM_OP = library.register(
    "routed_rms_norm",
    lambda x, weight, residual, key: layer_of(key).run(x, weight, residual),
    _normed,
)
ACTIVATION_OP = library.register(
    "routed_act_and_mul", lambda x, key: layer_of(key).run(x), _activated
)


def decline(module: Any) -> None:
    """As for a linear layer."""
    vars(module).setdefault(_ATTRIBUTE, None)


def find(module: Any) -> RoutedNorm | RoutedActivation | None:
    layer: RoutedNorm | RoutedActivation | None = getattr(module, _ATTRIBUTE, None)
    return layer


def forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """The wrapper for the `forward` of both engines' norms and activations."""
    layer, out = find(module), None
    # SGLang's further arguments name a backend, or a quantized layer to fuse with.
    if layer is not None and len(args) <= 3 and "backend" not in kwargs:
        out = None if "quant_linear" in kwargs else layer.forward(*args, **kwargs)
    return original(module, *args, **kwargs) if out is None else out
