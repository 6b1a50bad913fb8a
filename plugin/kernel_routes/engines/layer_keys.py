"""How a compiled graph names a layer to an op of ours: by the address of a one-byte tensor.

Every layer's graph is then the same, and does not depend on what became of its weight.
"""

import weakref
from typing import Generic, TypeVar

import torch
from torch import Tensor

Layer = TypeVar("Layer")


class LayerKeys(Generic[Layer]):
    def __init__(self) -> None:
        self._layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()

    def issue(self, layer: Layer, device: torch.device) -> Tensor:
        """The layer must keep its key."""
        key = torch.zeros(1, dtype=torch.uint8, device=device)
        self._layers[key.data_ptr()] = layer
        return key

    def __getitem__(self, key: Tensor) -> Layer:
        return self._layers[key.data_ptr()]
