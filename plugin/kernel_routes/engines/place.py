"""Where a worker is in its server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    leads_stage: bool  # It is the first TP rank of its pipeline stage.
    stage: int = 0
    stages: int = 1
    replica: int = 0  # Under data parallelism.
