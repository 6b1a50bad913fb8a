"""How much of a model's weights the routes serve, for a loaded model or a planned one."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kernel_routes import text

_LEAST_SHARE = 0.005  # Norms and biases would fill the report.


@dataclass(frozen=True)
class LayerBytes:
    """The parameters of one module, on one rank."""

    names: tuple[str, ...]  # A tied weight has several.
    nbytes: int
    read_bytes: float  # For one token at batch 1.
    kind: str  # Such as "bfloat16 experts".


@dataclass(frozen=True)
class Coverage:
    weight_bytes: int  # Without the routes.
    routed_bytes: int
    served_share: float  # Of the bytes read for one token at batch 1.
    unserved: dict[str, float]  # What the rest is -> its share, the largest first.

    def lines(self, has_draft_model: bool = False) -> list[str]:
        sizes = f"weights take {text.size(self.routed_bytes)}, from {text.size(self.weight_bytes)}"
        if not has_draft_model:
            return [sizes, *describe(self.served_share, self.unserved)]
        shares = describe(self.served_share, self.unserved, "the target model's")
        return [sizes, *shares, "the draft model runs stock, and these figures leave it out"]


def describe(served_share: float, unserved: Mapping[str, float], whose: str = "the") -> list[str]:
    return [
        f"routes serve {served_share:.1%} of {whose} weight bytes read for one token",
        *(f"  no route serves {share:.1%}: {what}" for what, share in unserved.items()),
    ]


def pattern(name: str) -> str:
    """The name with * for its numbers, such as model.layers.*.mlp."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def measure(layers: Sequence[LayerBytes], served: Collection[str], extra_bytes: int) -> Coverage:
    read_bytes = sum(layer.read_bytes for layer in layers)
    read = read_bytes or 1  # To divide by.
    rest = [layer for layer in layers if not any(name in served for name in layer.names)]
    counts = Counter[tuple[str, str]]()
    nbytes: dict[tuple[str, str], float] = {}
    for layer in rest:
        group = pattern(layer.names[-1]), layer.kind
        counts[group] += 1
        nbytes[group] = nbytes.get(group, 0) + layer.read_bytes
    unserved = {
        f"{counts[name, kind]} x {name} ({kind})": nbytes[name, kind] / read
        for name, kind in sorted(nbytes, key=nbytes.__getitem__, reverse=True)
        if nbytes[name, kind] >= _LEAST_SHARE * read
    }
    total = sum(layer.nbytes for layer in layers)
    share = (read_bytes - sum(layer.read_bytes for layer in rest)) / read
    return Coverage(total, total + extra_bytes, share, unserved)
