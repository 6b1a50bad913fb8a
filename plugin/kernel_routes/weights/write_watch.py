"""Notices writes to a layer's weight that no engine method announces.

RL frameworks call a weight's loader or `weight.data.copy_` themselves. Torch counts the writes to
a tensor and its views, but `.data` hands out an alias with a counter of its own. The `.data` of a
watched parameter, and of the aliases that loaders take of it, shares the counter instead.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _keeps_watch(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def aliasing(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        alias = method(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            alias.__class__ = _Alias
        return alias

    return aliasing


class _CountsWrites:
    # Both engines load the LM head by `weight[:n].data.copy_`; `state_dict` detaches.
    __getitem__ = _keeps_watch(Tensor.__getitem__)
    narrow = _keeps_watch(Tensor.narrow)
    detach = _keeps_watch(Tensor.detach)

    @property
    def data(self: Any) -> Any:
        return Tensor.detach(self)  # Compiled graphs insist on a plain tensor here.

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


class _Alias(_CountsWrites, Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # What is saved or copied is a plain tensor, which loads where the plugin is not installed.
    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(Tensor.detach(self), memo)


@functools.cache
def _counting_class(base: type) -> type:
    if issubclass(base, _CountsWrites):
        return base
    name = f"Watched{base.__name__}"
    # Compile caches pickle classes by name.
    globals()[name] = counting = type(name, (_CountsWrites, base), {"__module__": __name__})
    return counting


class WriteWatch:
    """Says whether a layer's parameter was written or replaced since this object was made."""

    def __init__(self, layer: Any, name: str) -> None:
        self._layer = layer
        self._name = name
        self._parameter = getattr(layer, name)
        self._parameter.__class__ = _counting_class(self._parameter.__class__)
        self.weight = Tensor.detach(self._parameter)
        self._version, self._address = self.weight._version, self.weight.data_ptr()

    def changed(self) -> bool:
        return (
            self.weight._version != self._version
            or self._layer._parameters.get(self._name) is not self._parameter
            or self._parameter.data_ptr() != self._address
        )
