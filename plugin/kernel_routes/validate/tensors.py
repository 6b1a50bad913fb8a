"""Inputs and comparisons that the routes' checks share."""

import torch
from torch import Tensor


def same_bits(a: Tensor, b: Tensor) -> bool:
    integers = torch.int32 if a.element_size() == 4 else torch.int16
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))


def gaussian(rows: int, columns: int, scale: float, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(rows + columns)
    values = torch.randn(rows, columns, generator=generator, device=device)
    return values.mul_(scale).bfloat16()
