"""One layer under packed-linear, and the op through which an engine's graph reaches it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines.weight_copies import WeightCopy
from kernel_routes.ops import PackedWeight, library, packed_linear

# The graph names a layer only by its weight. So what an engine compiles and caches does not
# depend on which layers the memory of the day had room for.
_by_address: "weakref.WeakValueDictionary[int, PackedLayer]" = weakref.WeakValueDictionary()


class PackedLayer(WeightCopy):
    def __init__(self, name: str, module: Any, max_tokens: int) -> None:
        super().__init__(name, module)
        self.max_tokens = max_tokens
        self.calls = 0
        _by_address[self.weight.data_ptr()] = self
        module._kernel_routes_packed = True

    def try_packed(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        packed = self.stored
        if (
            not isinstance(packed, PackedWeight)
            or x.numel() > self.max_tokens * packed.shape[1]
            or x.dtype != packed.dtype
            or (bias is not None and bias.dtype != packed.dtype)
            or self.is_stale()
        ):
            return None
        self.calls += 1
        return packed_linear(x, packed, bias)

    def run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The packed kernel where it serves, and otherwise the engine's own."""
        out = self.try_packed(x, bias)
        if out is None:
            out = self.module.quant_method.apply(self.module, x, bias)
        return out

    def refresh(self) -> None:
        old_address = self.weight.data_ptr()
        super().refresh()
        _by_address.pop(old_address, None)
        _by_address[self.weight.data_ptr()] = self


def _find(weight: Tensor) -> PackedLayer | None:
    layer = _by_address.get(weight.data_ptr())
    return layer if layer is not None and layer.weight.shape == weight.shape else None


def _routed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer = _find(weight)
    return torch.nn.functional.linear(x, weight, bias) if layer is None else layer.run(x, bias)


def _routed_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


# The choice by batch size is inside this op, where torch.compile cannot freeze it.
_ROUTED_OP = library.register("routed_linear", _routed_linear, _routed_output)


def try_linear(module: Any, x: Tensor, bias: Tensor | None) -> Tensor | None:
    """The layer's output, or None if this call is the engine's."""
    if not getattr(module, "_kernel_routes_packed", False):
        return None
    if torch.compiler.is_compiling():
        out: Tensor = _ROUTED_OP(x, module.weight, bias)
        return out
    layer = _find(module.weight)
    return None if layer is None else layer.try_packed(x, bias)
