"""How far two greedy runs' log-probabilities lie apart.

The tests' yardstick. It bounds every token, where `kernel-routes compare` averages over a step.
"""

import statistics
import struct
from dataclasses import dataclass

Run = list[list[dict[int, float]]]  # As the drivers' log_probabilities returns it.


@dataclass(frozen=True)
class Agreement:
    steps: int
    mean: float
    largest: float


def compare(first: Run, second: Run) -> Agreement:
    """Follows each prompt for as long as both runs have seen the same tokens."""
    steps = 0
    gaps = []
    for prompt in zip(first, second, strict=True):
        for a, b in zip(*prompt, strict=True):
            steps += 1
            gaps += [abs(a[token] - b[token]) for token in a.keys() & b.keys()] or [float("inf")]
            if next(iter(a)) != next(iter(b)):
                break
    return Agreement(steps, statistics.fmean(gaps), max(gaps))


def as_integers(run: Run) -> list[dict[int, int]]:
    """Each step's bits, for runs that must be equal."""
    steps = [step for prompt in run for step in prompt]
    return [{t: struct.unpack("q", struct.pack("d", p))[0] for t, p in s.items()} for s in steps]
