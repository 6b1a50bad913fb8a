"""Lets a compiled graph name a layer by the address of a one-byte tensor.

Every layer's graph is then the same, and what the op counts or chooses is not frozen by tracing.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

_layers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def new_key(layer: object, device: torch.device) -> Tensor:
    """A tensor whose address names the layer, which must keep that tensor."""
    key = torch.zeros(1, dtype=torch.uint8, device=device)
    _layers[key.data_ptr()] = layer
    return key


def layer_of(key: Tensor) -> Any:
    return _layers[key.data_ptr()]
