"""Notices writes to a layer's weight that no engine method announces.

RL frameworks call a weight's loader or `weight.data.copy_` themselves. Torch counts the writes to
a tensor and its views, but `.data` hands out an alias with a counter of its own. The `.data` of a
watched parameter, and of its slices, shares the counter instead.
"""

import functools
from typing import Any

import torch
from torch import Tensor


class _CountsWrites:
    @property
    def data(self: Any) -> Any:
        return self.detach()

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)

    def __getitem__(self: Any, index: Any) -> Any:
        # Both engines load the LM head by `weight[:n].data.copy_`.
        part = Tensor.__getitem__(self, index)
        if not torch.compiler.is_compiling():
            part.__class__ = _Slice
        return part


class _Slice(_CountsWrites, Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


@functools.cache
def _counting_class(base: type) -> type:
    if issubclass(base, _CountsWrites):
        return base
    name = f"Watched{base.__name__}"
    # Compile caches pickle classes by name.
    globals()[name] = counting = type(name, (_CountsWrites, base), {"__module__": __name__})
    return counting


class WriteWatch:
    """Says whether `layer.weight` was written or replaced since this object was made."""

    def __init__(self, layer: Any) -> None:
        self._parameters = layer._parameters  # Read every step; attribute access is far slower.
        self._parameter = layer.weight
        self._parameter.__class__ = _counting_class(self._parameter.__class__)
        self.weight: Tensor = self._parameter.detach()
        self._version = self.weight._version

    def changed(self) -> bool:
        return (
            self.weight._version != self._version
            or self._parameters.get("weight") is not self._parameter
        )
