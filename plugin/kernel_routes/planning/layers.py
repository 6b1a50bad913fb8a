"""A layer as one rank of an engine holds it."""

import enum
import math
from dataclasses import dataclass


class Kind(enum.Enum):
    LINEAR = enum.auto()
    ROUTER = enum.auto()
    HEAD = enum.auto()
    TABLE = enum.auto()  # An embedding that is not the head.
    EXPERTS = enum.auto()
    NORM = enum.auto()
    ACTIVATION = enum.auto()  # Of an MLP. It has no weight.
    ENCODER = enum.auto()  # All that is outside the language model.
    OTHER = enum.auto()  # The model multiplies it in a way that no route sees.


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Kind
    shapes: tuple[tuple[int, ...], ...]  # Experts have two: gate and up, then down.
    shards: int = 1  # The ranks that share its K.
    top_k: int = 0
    all_experts: int = 0  # On all ranks.
    activation: str = ""  # Of experts or an MLP, by Transformers' name.
    is_tied: bool = False
    bits: float = 16  # For each weight, with its share of any scales.

    @property
    def weights(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def nbytes(self) -> int:
        return int(self.weights * self.bits / 8)

    @property
    def read_share(self) -> float:
        """The share of its bytes that one token reads at batch 1."""
        if self.kind is Kind.EXPERTS:
            return self.top_k / self.all_experts
        return float(self.kind not in (Kind.TABLE, Kind.ENCODER))
