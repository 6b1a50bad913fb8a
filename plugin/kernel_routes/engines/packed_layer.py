"""One layer under packed-linear, and the op through which an engine's graph reaches it."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines.layer_keys import LayerKeys
from kernel_routes.engines.weight_copy import WeightCopy
from kernel_routes.ops import PackedWeight, library, packed_linear, product, unpack
from kernel_routes.tiles import MAX_DECODE_TOKENS

_ATTRIBUTE = "_kernel_routes_packed"
_keys: LayerKeys["PackedLayer"] = LayerKeys()


class PackedLayer(WeightCopy):
    def __init__(
        self, name: str, module: Any, max_tokens: int, why_keep: str | None, *, invariant: bool
    ) -> None:
        """Past `max_tokens`, the engine's kernel is faster on an original that is kept."""
        super().__init__(name, module, why_keep)
        self.max_tokens, self.invariant, self.calls = max_tokens, invariant, 0
        self.key, self.rows = _keys.issue(self, module.weight.device), len(module.weight)
        setattr(module, _ATTRIBUTE, self)

    def packed(self) -> PackedWeight | None:
        """The packed weight, unless the original is newer."""
        packed = self.current()
        assert isinstance(packed, PackedWeight | None)
        return packed

    def try_packed(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        stored = self.stored
        if stored is None or {x.dtype, x.dtype if bias is None else bias.dtype} != {stored.dtype}:
            return None
        if self.invariant:
            self.calls += 1
            return product.products(x, [self.packed() or self.module.weight], bias)[0]
        tokens = x.numel() // stored.shape[1]
        if stored.original is not None and tokens > self.max_tokens:
            return None
        packed = self.packed()
        if packed is None:
            return None
        self.calls += 1
        if not x.is_cuda and tokens > MAX_DECODE_TOKENS:  # The CPU's ordered product is slow.
            return torch.nn.functional.linear(x, unpack(packed), bias)
        return packed_linear(x, packed, bias)


def find(module: Any) -> PackedLayer | None:
    layer: PackedLayer | None = getattr(module, _ATTRIBUTE, None)
    return layer


def _routed_linear(x: Tensor, key: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    layer = _keys[key]
    out = layer.try_packed(x, bias)
    return layer.module.quant_method.apply(layer.module, x, bias) if out is None else out


def _routed_output(x: Tensor, key: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


# The choice by batch size is inside this op, where torch.compile cannot freeze it.
_ROUTED_OP = library.register("routed_linear", _routed_linear, _routed_output)


def try_linear(module: Any, x: Tensor, bias: Tensor | None) -> Tensor | None:
    """The layer's output, or None if this call is the engine's."""
    layer = find(module)
    if layer is None:
        return None
    if torch.compiler.is_compiling():
        out: Tensor = _ROUTED_OP(x, layer.key, bias, layer.rows)
        return out
    return layer.try_packed(x, bias)


def hand_over(module: Any) -> PackedLayer | None:
    """To a route that multiplies the packed weight itself."""
    layer: PackedLayer | None = vars(module).pop(_ATTRIBUTE, None)
    return layer if layer and layer.stored else None
