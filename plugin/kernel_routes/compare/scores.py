"""Task scores with confidence intervals, from each document's score in each repeat."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import TypedDict

CONFIDENCE = 0.95


class Metric(TypedDict):
    higher_is_better: bool
    documents: list[float]


TaskRun = dict[str, Metric]


@dataclass(frozen=True)
class Estimate:
    mean: float
    half_width: float


@dataclass(frozen=True)
class Score:
    name: str
    higher_is_better: bool
    documents: int
    baseline: Estimate
    candidate: Estimate
    difference: Estimate
    # The distance between the baseline's best and worst repeat.
    baseline_spread: float


def _estimate(values: Sequence[float], deviations: float) -> Estimate:
    error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return Estimate(fmean(values), deviations * error)


def _by_document(runs: Sequence[TaskRun], name: str) -> list[float]:
    return list(map(fmean, zip(*(run[name]["documents"] for run in runs), strict=True)))


def compare(baseline: Sequence[TaskRun], candidate: Sequence[TaskRun]) -> list[Score]:
    """Documents are the samples, since repeats of a greedy run are far from independent."""
    if not baseline or not candidate:
        return []
    # The intervals hold together, so that a suite of many tasks is not rejected by chance.
    deviations = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / (2 * len(baseline[0])))
    scores = []
    for name, metric in baseline[0].items():
        ours, theirs = _by_document(baseline, name), _by_document(candidate, name)
        repeats = [fmean(run[name]["documents"]) for run in baseline]
        scores.append(
            Score(
                name,
                metric["higher_is_better"],
                documents=len(ours),
                baseline=_estimate(ours, deviations),
                candidate=_estimate(theirs, deviations),
                difference=_estimate(
                    [b - a for a, b in zip(ours, theirs, strict=True)], deviations
                ),
                baseline_spread=max(repeats) - min(repeats),
            )
        )
    return scores
