"""Where a worker is in its server."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Place:
    leads_stage: bool  # It is the first TP rank of its pipeline stage.
    stage: int = 0
    stages: int = 1
    replica: int = 0  # Under data parallelism.
    groups: tuple[Any, ...] = ()  # Gloo groups that together span the replica: TP, then PP.


def groups_of(*coordinators: Any) -> tuple[Any, ...]:
    return tuple(each.cpu_group for each in coordinators if each.world_size > 1)
