"""One tensor of a gather, as the transports see it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def gathered_shape(x: Tensor, dim: int, ranks: int) -> list[int]:
    return [size * ranks if i == dim else size for i, size in enumerate(x.shape)]


@dataclass(frozen=True)
class Payload:
    """Bytes only, so that nothing can convert them."""

    source: Tensor  # [rows, width], with contiguous rows. A row starts at the gathered dimension.
    target: Tensor  # [rows, ranks, width], dense.
    tokens: int
    itemsize: int

    @classmethod
    def of(cls, x: Tensor, out: Tensor, dim: int, token_dim: int = 0) -> "Payload":
        """`x` is not empty, `out` is dense, and `dim` counts from the front."""
        rows = x.reshape(math.prod(x.shape[:dim]), -1)
        if rows.stride(1) != 1:
            rows = rows.clone(memory_format=torch.contiguous_format)
        target = out.view(len(rows), -1, rows.shape[1])
        return cls(rows.view(torch.uint8), target.view(torch.uint8), x.shape[token_dim], x.itemsize)
