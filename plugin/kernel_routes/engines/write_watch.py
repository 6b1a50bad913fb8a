"""Notices any write that torch makes to a layer's weight, whoever asked for it.

RL frameworks call `load_weights` or `weight.data.copy_` themselves, past every engine hook. Torch
counts the writes to a tensor, but `.data` hands out an alias with a counter of its own. A watched
parameter's `.data` shares the counter instead.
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
