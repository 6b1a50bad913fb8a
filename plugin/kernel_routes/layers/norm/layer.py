"""A routed norm or activation, and the ops through which an engine's graph reaches it."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.norm import act_and_mul, rms_norm
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.layers.fusion.activated_gemm import ActivatedGemm
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.ops import activation, library, norm

_ATTRIBUTE = "_kernel_routes_norm_activation"


class RoutedLayer:
    """A layer holds no copy of a weight, so updates and sleep need no care."""

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.module = module
        self.dtype = dtype
        self.calls = 0
        self.key = new_key(self, device)
        setattr(module, _ATTRIBUTE, self)

    def takes(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype == self.dtype


class RoutedNorm(RoutedLayer):
    def __init__(self, module: Any, device: torch.device, eps: float, zero_centered: bool) -> None:
        super().__init__(module, module.weight.dtype, device)
        self.eps = eps
        self.zero_centered = zero_centered

    def kernel_spec(self) -> KernelSpec:
        return rms_norm.kernel_spec(self.dtype, len(self.module.weight))

    def plan_key(self) -> Hashable:
        """What its plan depends on, besides the layouts of the tensors."""
        return RoutedNorm, self.eps, self.zero_centered

    def find_plan(self, x: Tensor, weight: Tensor, residual: Tensor | None) -> library.Run:
        """A plan for these layouts, or else the op itself. Either takes the op's arguments."""
        arguments = x, weight, self.eps, residual, self.zero_centered
        plan = library.find_plan(self.plan_key(), (x, weight, residual), norm.plan, arguments)
        return norm.inference if plan is None else plan

    def run(self, x: Tensor, weight: Tensor, residual: Tensor | None) -> list[Tensor]:
        self.calls += 1
        plan = self.find_plan(x, weight, residual)
        outs: list[Tensor] = plan(x, weight, self.eps, residual, self.zero_centered)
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
        self.fusion: ActivatedGemm | None = None  # With the GEMM ahead of it.

    def kernel_spec(self) -> KernelSpec:
        return act_and_mul.kernel_spec(self.dtype, gelu_tanh=self.gelu_tanh)

    def plan_key(self) -> Hashable:
        """What its plan depends on, besides the layout of x."""
        return RoutedActivation, self.gelu_tanh, self.fusion is None

    def find_plan(self, x: Tensor) -> library.Run:
        """A plan for this layout, or else the op itself. Either takes the op's arguments."""
        plan = library.find_plan(self.plan_key(), (x,), activation.plan, (x, self.gelu_tanh, None))
        return activation.inference if plan is None else plan

    def run(self, x: Tensor) -> Tensor:
        self.calls += 1
        plan = self.find_plan(x)
        out: Tensor = plan(x, self.gelu_tanh, None)
        return out

    def forward(self, x: Tensor) -> Tensor | None:
        """What the module returns, or None if this call is the engine's."""
        if torch.compiler.is_compiling():
            return ACTIVATION_OP(x, self.key) if self.takes(x) else None
        if self.fusion is not None and self.fusion.take_result(x):
            return x
        return self.run(x) if self.takes(x) else None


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
    """Spares each of its calls a failed look-up, as for a linear layer."""
    vars(module).setdefault(_ATTRIBUTE, None)


def find(module: Any) -> RoutedNorm | RoutedActivation | None:
    layer: RoutedNorm | RoutedActivation | None = getattr(module, _ATTRIBUTE, None)
    return layer


def forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """The wrapper for the `forward` of both engines' norms and activations."""
    layer = find(module)
    # SGLang's further arguments name a backend, or a quantized layer to fuse with.
    is_usual_call = len(args) <= 3 and "backend" not in kwargs and "quant_linear" not in kwargs
    if layer is not None and is_usual_call:
        out = layer.forward(*args, **kwargs)
        if out is not None:
            return out
    return original(module, *args, **kwargs)
