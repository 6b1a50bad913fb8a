"""The inputs of the gated delta rule's definitions, in their order."""

from typing import Any, NamedTuple, Self

from torch import Tensor

from kernel_routes.validate.suite.solutions.operands import dense


class Step(NamedTuple):
    a_log: Tensor
    a: Tensor
    dt_bias: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    b: Tensor
    state: Tensor  # A copy of each sequence's, since every kernel updates it in place.
    scale: float

    @classmethod
    def of(cls, inputs: tuple[Any, ...]) -> Self:
        *tensors, pool, slots, scale = inputs
        return cls._make((*dense(*tensors, pool[slots]), scale))


class Sequences(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    state: Tensor  # As in a Step.
    cu_seqlens: Tensor
    scale: float

    @classmethod
    def of(cls, inputs: tuple[Any, ...]) -> Self:
        *tensors, scale, pool, slots, cu_seqlens = inputs
        return cls._make((*dense(*tensors, pool[slots], cu_seqlens), scale))
