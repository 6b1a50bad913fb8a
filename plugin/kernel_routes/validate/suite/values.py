"""Seeded values for workloads that are more than Gaussian noise."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=seeded(seed))


def integers(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def boundaries(lengths: Iterable[int]) -> Tensor:
    return integers(itertools.accumulate(lengths, initial=0))


def choices(visible: Iterable[int], width: int) -> Tensor:
    """For each query, up to `width` different keys of those that it sees, and then -1."""
    generator = seeded(0)
    counts = list(visible)
    chosen = torch.full((len(counts), width), -1, dtype=torch.int32)
    for row, count in zip(chosen, counts, strict=True):
        row[:count] = torch.randperm(count, generator=generator)[:width]
    return chosen


def with_escapes(rows: int, columns: int) -> Tensor:
    """A BF16 weight with zeros, and values far outside the packed format's window."""
    weight = 0.02 * normal(rows, columns)
    weight.view(-1)[::97] *= 2**-20
    weight.view(-1)[5::211] = 0
    weight[0, 1] = 4
    return weight.bfloat16()
