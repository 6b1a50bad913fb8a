"""One layer under packed-linear, and the op through which an engine's graph reaches it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines.write_watch import WriteWatch
from kernel_routes.errors import RouteError
from kernel_routes.ops import PackedWeight, library, packed_linear, repack

# The graph names a layer only by its weight. So what an engine compiles and caches does not
# depend on which layers the memory of the day had room for.
_by_address: "weakref.WeakValueDictionary[int, PackedLayer]" = weakref.WeakValueDictionary()


class PackedLayer:
    def __init__(self, name: str, module: Any, max_tokens: int) -> None:
        self.name = name
        self.packed: PackedWeight | None = None  # Stays None if the values or the memory say no.
        self.calls = 0
        self.overflowed = False
        self.invalid = False
        self._module, self._max_tokens = module, max_tokens
        self._watch = WriteWatch(module)
        _by_address[self.weight.data_ptr()] = self
        module._kernel_routes_packed = True

    @property
    def weight(self) -> Tensor:
        return self._watch.weight

    def is_stale(self) -> bool:
        return self.invalid or self._watch.changed()

    def try_packed(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        if (
            self.packed is None
            or x.numel() > self._max_tokens * self.packed.shape[1]
            or x.dtype != torch.bfloat16
            or (bias is not None and bias.dtype != torch.bfloat16)
            or self.is_stale()
        ):
            return None
        self.calls += 1
        return packed_linear(x, self.packed, bias)

    def run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The packed kernel where it serves, and otherwise the engine's own."""
        out = self.try_packed(x, bias)
        if out is None:
            out = self._module.quant_method.apply(self._module, x, bias)
        return out

    def refresh(self) -> None:
        """Repacks in place, because captured graphs hold the packed weight's address."""
        old, new = self.weight, self._module.weight
        if self.packed is None or new.is_meta:  # Meta: a layer-by-layer reload is under way.
            return
        if (new.shape, new.stride(), new.dtype) != (old.shape, old.stride(), old.dtype):
            raise RouteError(
                f"An update changed the shape, strides or dtype of {self.name}.weight, which "
                "packed-linear cannot follow. Restart the server on the new weights."
            )
        if new.is_inference():
            raise RouteError(
                f"An update replaced {self.name}.weight with a tensor made in inference mode, "
                "where writes cannot be noticed. Copy the new values into the weight instead."
            )
        self.invalid = True
        self._watch = WriteWatch(self._module)
        _by_address.pop(old.data_ptr(), None)
        _by_address[self.weight.data_ptr()] = self
        self.packed = PackedWeight(self.packed.data, self.packed.shape, self.weight)
        self.overflowed = not repack(self.packed, self.weight)
        self.invalid = False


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


def apply(
    original: Callable[..., Tensor], method: Any, layer: Any, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    """A wrapper for the `apply` of both engines' unquantized methods."""
    out = try_linear(layer, x, bias)
    return original(method, layer, x, bias) if out is None else out
