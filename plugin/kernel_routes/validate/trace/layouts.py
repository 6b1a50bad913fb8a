"""Puts values into memory with given strides and a given storage offset."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

GAP_BYTE = 0xFF  # NaN in a float and -1 in an integer, so reading a gap shows in the result.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Layout:
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def dense(shape: Sequence[int]) -> "Layout":
        sizes = [max(size, 1) for size in shape]
        return Layout(tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))))


def strided(tensor: Tensor) -> Layout:
    """As a slice of a wider tensor: a gap after each step of the outermost axis that has steps."""
    strides = list(Layout.dense(tensor.shape).strides)
    dim = next((dim for dim, size in enumerate(tensor.shape[:-1]) if size > 1), -1)
    for outer in range(dim + 1):
        strides[outer] += _ALIGNMENT * math.prod(tensor.shape[outer + 1 : dim + 1])
    return Layout(tuple(strides))


def offset(tensor: Tensor) -> Layout:
    return Layout(Layout.dense(tensor.shape).strides, _ALIGNMENT // tensor.element_size())


def place(values: Tensor, layout: Layout) -> Tensor:
    """A copy of the values, in a storage of its own."""
    steps = list(zip(values.shape, layout.strides, strict=True))
    extent = 1 + sum((size - 1) * stride for size, stride in steps) if values.numel() else 0
    nbytes = max(layout.offset + extent, 1) * values.element_size()
    memory = torch.full((nbytes,), GAP_BYTE, dtype=torch.uint8, device=values.device)
    placed = memory.view(values.dtype).as_strided(values.shape, layout.strides, layout.offset)
    once = tuple(slice(None if stride else 1) for stride in layout.strides)  # Broadcast axes.
    placed[once].copy_(values[once])
    return placed


def storage_bytes(tensor: Tensor) -> Tensor:
    """All the memory behind a tensor, gaps included."""
    return torch.zeros(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def element_bytes(tensor: Tensor) -> Tensor:
    """[elements, bytes of each]"""
    dense = tensor.clone(memory_format=torch.contiguous_format)
    return storage_bytes(dense).view(tensor.numel(), tensor.element_size())
