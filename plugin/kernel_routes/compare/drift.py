"""Tells a changed model from rounding, on tokens that both servers have scored.

A server computes each step twice: in decode as it writes, and in prefill as it scores. The two
round differently, and their gap is its noise. A changed weight moves both alike, so it adds to the
gaps between the servers, and not to either one's own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, median, stdev

from kernel_routes.compare.agreement import Run, step_gap
from kernel_routes.compare.scores import CONFIDENCE, Estimate

LEAST_PROMPTS = 8
# Once two sums round apart, the difference spreads to every value within a few layers. A median gap
# far below the mean says that this seldom happened, and a lossless candidate may well exceed it.
_LEAST_MEDIAN = 0.3


class CannotTellError(Exception):
    """The runs do not show the baseline's noise."""


@dataclass(frozen=True)
class Texts:
    """What one server wrote, and the same tokens as each server scored them."""

    written: Run
    by_itself: Run
    by_the_other: Run

    def as_rescored(self) -> Run:
        """Its own scoring, as a run with the same text."""
        return {i: replace(s, tokens=self.written[i].tokens) for i, s in self.by_itself.items()}


@dataclass(frozen=True)
class Drift:
    """Mean gaps. An estimate less its half width, or plus it, is a bound at CONFIDENCE."""

    prompts: int
    steps: int
    noise: float  # The baseline's.
    repeated_error: Estimate
    extra_noise: Estimate  # The candidate's, beyond the baseline's.


def _students_t(freedom: int) -> float:
    """The one-sided quantile, by its series in 1 / freedom. Within 0.2% from 7."""
    z = NormalDist().inv_cdf(CONFIDENCE)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def _estimate(values: Sequence[float]) -> Estimate:
    """Prompts are the samples, since a text's steps share their context's rounding."""
    error = stdev(values) / math.sqrt(len(values))
    return Estimate(fmean(values), _students_t(len(values) - 1) * error)


def _gaps(texts: Texts, prompt: int) -> list[tuple[float, float]]:
    """For each step, the writer's gap from itself and from the other. The first is no decode."""
    runs = texts.written, texts.by_itself, texts.by_the_other
    steps = zip(*(run[prompt].likeliest[1:] if prompt in run else () for run in runs), strict=False)
    gaps = ((step_gap(written, own), step_gap(written, other)) for written, own, other in steps)
    return [(own, other) for own, other in gaps if own is not None and other is not None]


def _noise(gaps: Sequence[tuple[float, float]], otherwise: float) -> float:
    """A step with equal bits rounded alike both times, and so says nothing of rounding."""
    return fmean([own for own, _ in gaps if own] or [otherwise])


def measure(baseline: Texts, candidate: Texts) -> Drift:
    both = ((_gaps(baseline, prompt), _gaps(candidate, prompt)) for prompt in baseline.written)
    prompts = [(ours, theirs) for ours, theirs in both if ours and theirs]
    if len(prompts) < LEAST_PROMPTS:
        raise CannotTellError(
            f"Only {len(prompts)} prompts could be scored, and {LEAST_PROMPTS} are needed."
        )
    own = [gap for ours, _ in prompts for gap, _ in ours]
    if not any(own) or median(own) < _LEAST_MEDIAN * fmean(filter(None, own)):
        raise CannotTellError("The baseline mostly rounds alike in decode and in prefill.")
    typical, noises, repeated, extra = fmean(filter(None, own)), [], [], []
    for ours, theirs in prompts:
        noises.append(our_noise := _noise(ours, typical))
        their_noise = _noise(theirs, our_noise)
        across = sum(fmean(gap for _, gap in gaps) for gaps in (ours, theirs))
        repeated.append((across - our_noise - their_noise) / 2)
        extra.append(their_noise - our_noise)
    steps = sum(len(ours) + len(theirs) for ours, theirs in prompts)
    return Drift(len(prompts), steps, fmean(noises), _estimate(repeated), _estimate(extra))
