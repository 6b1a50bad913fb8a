"""Ops that store, move or add up values."""

from torch import Tensor


def unchanged(x: Tensor) -> Tensor:
    return x.clone()


def both_unchanged(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.clone(), b.clone()


def sum_of_parts(parts: Tensor, bias: Tensor) -> Tensor:
    return (parts.double().sum(0) + bias.double()).to(bias.dtype)


def sum_over_one_rank(partial: Tensor, bias: Tensor) -> Tensor:
    return sum_of_parts(partial[None], bias)
