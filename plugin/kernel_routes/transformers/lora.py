"""PEFT's LoRA layers, which multiply by the merged and rounded weight that a server is given.

The merge writes to no parameter, so the base weights cannot drift. It starts from operands in the
server's type, so that FP32 master weights and FSDP's 16-bit copies of them give one result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from kernel_routes.ops import gradients
from kernel_routes.ops.linear import gemms
from kernel_routes.transformers import allowed, forwards

LINEAR = "peft.tuners.lora.layer.Linear"
PARAMETER = "peft.tuners.lora.layer.ParamWrapper"  # For weights that no Linear holds.


def is_layer(module: nn.Module) -> bool:
    return allowed.class_name(module) in (LINEAR, PARAMETER)


def active_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def weight_name(layer: Any) -> str:
    """That of the base layer's parameter which it adapts."""
    return str(layer.parameter_name) if allowed.class_name(layer) == PARAMETER else "weight"


def unsupported_reason(layer: Any) -> str | None:
    if layer.merged:
        return "its adapter is merged in place. Call unmerge_adapter() or merge_and_unload()"
    for name in active_adapters(layer):
        dropout = layer.lora_dropout[name]
        if variant := layer.lora_variant.get(name):
            return f"its adapter is a {type(variant).__name__}, not plain LoRA"
        if layer.lora_B[name].bias is not None:
            return "its adapter has a lora_bias"
        if dropout.training and getattr(dropout, "p", 0):
            return "a server has no lora_dropout. Set it to 0"
    return None


def factors(
    layer: Any, dtype: torch.dtype, whole: Callable[[Tensor], Tensor] = forwards.whole
) -> tuple[Tensor, Tensor]:
    """FP32 [..., out, rank] and [..., rank, in], whose product sums the active adapters."""
    ups, downs = [], []
    for name in active_adapters(layer):
        up = whole(layer.lora_B[name].weight).to(dtype).float() * layer.scaling[name]
        down = whole(layer.lora_A[name].weight).to(dtype).float()
        if getattr(layer.get_base_layer(), weight_name(layer)).ndim == 3:
            up = up.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
            down = down.unflatten(0, (layer.num_experts, -1))
        ups.append(up)
        downs.append(down)
    return torch.cat(ups, dim=-1), torch.cat(downs, dim=-2)


def merged(weight: Tensor, up: Tensor, down: Tensor, dtype: torch.dtype) -> Tensor:
    """Torch's GEMM will do: the forward and the update give it the same operands, in no batch."""
    # On sm_8x, a vLLM in this process replaces matmul, which then has no gradient.
    multiply = torch.mm if up.ndim == 2 else torch.bmm
    with torch.autocast(weight.device.type, enabled=False):
        return multiply(up, down).add_(weight.to(dtype)).to(dtype)


class _MergedLinear(torch.autograd.Function):
    """Keeps no merged weight, and reaches the factors' gradients without the whole weight's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, up: Tensor, down: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight, up, down)
        bias = None if bias is None else bias.to(x.dtype)
        return gemms(x, [merged(weight, up, down, x.dtype)], bias)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, up, down = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, wants_up, wants_down = ctx.needs_input_grad
        of_x = of_weight = of_bias = of_up = of_down = None
        if wants_x:
            of_x = gemms(gradient, [merged(weight, up, down, x.dtype).T])[0]
        if wants_weight:
            of_weight = gradients.weight_gradient(gradient, x, weight)
        if wants_bias:
            of_bias = gradients.bias_gradient(gradient)
        x_rows, gradient_rows = x.flatten(0, -2), gradient.flatten(0, -2)
        if wants_up:
            of_up = gradient_rows.T @ (x_rows @ down.to(x.dtype).T)
        if wants_down:
            of_down = (gradient_rows @ up.to(x.dtype)).T @ x_rows
        return of_x, of_weight, of_bias, of_up, of_down


def _linear(layer: Any, x: Tensor) -> Any:
    base = layer.base_layer
    if not active_adapters(layer):
        return base(x)
    x = gradients.autocast(x)
    return _MergedLinear.apply(x, forwards.whole(base.weight), base.bias, *factors(layer, x.dtype))


def _with_merged_parameter(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not active_adapters(layer):
        return layer.base_layer(x, *args, **kwargs)
    dtype = gradients.autocast(x).dtype
    path = layer.parameter_name
    holder = layer.base_layer
    while is_layer(holder):  # Each parameter of one module has a wrapper of its own.
        path = f"base_layer.{path}"
        holder = holder.base_layer
    weight = forwards.whole(getattr(holder, layer.parameter_name))
    substitute = {path: merged(weight, *factors(layer, dtype), dtype)}
    return torch.func.functional_call(layer.base_layer, substitute, (x, *args), kwargs)


FORWARDS: dict[str, Callable[..., Any]] = {LINEAR: _linear, PARAMETER: _with_merged_parameter}
