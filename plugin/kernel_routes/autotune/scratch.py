"""Operands that stand in for a model's. They leave torch's global random state alone."""

import math

import torch
from torch import Tensor

_WEIGHT_SCALE = 0.02


def values(device: torch.device, dtype: torch.dtype, *shape: int, scale: float = 1) -> Tensor:
    """Made in their own type, since a stack of experts in FP32 would take gigabytes more."""
    generator = torch.Generator(device).manual_seed(math.prod(shape))
    return torch.empty(shape, dtype=dtype, device=device).normal_(0, scale, generator=generator)


def weight(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """A weight that has escapes as a trained one does, and that packs in FP16 too."""
    return values(device, torch.bfloat16, *shape, scale=_WEIGHT_SCALE).to(dtype)


def cut(size: int, most: int) -> int:
    """Shrinks `size` to about `most`, and keeps its remainder in blocks of 128."""
    return min(size, max(128, most - most % 128) + size % 128)
