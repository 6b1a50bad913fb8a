"""Tells a changed model from rounding, on tokens that both servers have scored.

Each scores the baseline's text twice, the second time behind one more token. That barely changes
what a wrong weight does to a step, but every sum rounds anew. So a changed model repeats its
difference from the baseline, and rounding does not. Other batches would not do, since the first
layers round alike in all of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, median, stdev

from kernel_routes.compare.agreement import Run, is_fragment, step_gap
from kernel_routes.compare.scores import CONFIDENCE, Estimate

LEAST_PROMPTS = 8
# Once two sums round apart, the difference spreads to every value within a few layers. A median gap
# far below the mean says that this seldom happened, and a lossless candidate may well exceed it.
_LEAST_MEDIAN = 0.3
_WORST_SHARE = 0.05  # Few enough steps to show a fault at the edge of each block of 16.


class CannotTellError(Exception):
    """The runs do not show the baseline's noise."""


@dataclass(frozen=True)
class Texts:
    """What one server wrote in decode, and scored in prefill."""

    written: Run
    own: Run  # The same tokens.
    baselines: Run  # The baseline's tokens.
    shifted: Run  # Those again, behind one more token.

    def as_rescored(self) -> Run:
        """Its own scoring, as a run with the same text."""
        return {i: replace(s, tokens=self.written[i].tokens) for i, s in self.own.items()}


@dataclass(frozen=True)
class Drift:
    """Mean gaps. An estimate less its half width, or plus it, is a bound at CONFIDENCE."""

    prompts: int
    steps: int
    baseline_noise: float  # Between its decode and its prefill.
    noise: float  # That, or the servers' gap that did not repeat, if it is larger.
    repeated_error: Estimate
    extra_noise: Estimate  # The candidate's, beyond the baseline's.
    worst_steps: float  # The largest gaps between the servers, over the baseline's own largest.


def _students_t(freedom: int) -> float:
    """The one-sided quantile, by its series in 1 / freedom. Within 0.2% from 7."""
    z = NormalDist().inv_cdf(CONFIDENCE)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def _estimate(values: Sequence[float]) -> Estimate:
    """Prompts are the samples, since a text's steps share their context's rounding."""
    error = stdev(values) / math.sqrt(len(values))
    return Estimate(fmean(values), _students_t(len(values) - 1) * error)


def _steps(prompt: int, *runs: Run) -> list[tuple[dict[str, float], ...]]:
    return list(
        zip(*(run[prompt].likeliest if prompt in run else () for run in runs), strict=False)
    )


def _gaps(prompt: int, run: Run, other: Run) -> list[float]:
    """Leaves out the first step, which comes from the prefill."""
    gaps = (step_gap(*step) for step in _steps(prompt, run, other)[1:])
    return [gap for gap in gaps if gap is not None]


def _differences(baseline: Texts, candidate: Texts, prompt: int) -> list[tuple[float, float]]:
    """The candidate's from the baseline, both times, for each token that all four lists have."""
    runs = baseline.baselines, candidate.baselines, baseline.shifted, candidate.shifted
    return [
        (theirs[token] - ours[token], theirs_again[token] - ours_again[token])
        for ours, theirs, ours_again, theirs_again in _steps(prompt, *runs)
        for token in ours.keys() & theirs.keys() & ours_again.keys() & theirs_again.keys()
        if not is_fragment(token)
    ]


def _noise(gaps: Sequence[float], otherwise: float) -> float:
    """A step with equal bits rounded alike both times, and so says nothing of rounding."""
    return fmean([gap for gap in gaps if gap] or [otherwise])


def _worst(gaps: Sequence[float]) -> float:
    return fmean(sorted(gaps)[-math.ceil(_WORST_SHARE * len(gaps)) :] or [0.0])


def measure(baseline: Texts, candidate: Texts) -> Drift:
    prompts = []
    across = []  # The gaps between the two servers.
    for i in baseline.written:
        ours, theirs = (_gaps(i, each.written, each.own) for each in (baseline, candidate))
        differences = _differences(baseline, candidate, i)
        if ours and theirs and differences:
            prompts.append((ours, theirs, differences))
            across += _gaps(i, baseline.baselines, candidate.baselines)
    if len(prompts) < LEAST_PROMPTS:
        raise CannotTellError(
            f"Only {len(prompts)} prompts could be scored, and {LEAST_PROMPTS} are needed, "
            "each with an answer of 4 tokens or more."
        )
    own = [gap for ours, _, _ in prompts for gap in ours]
    nonzero = [gap for gap in own if gap]
    if not nonzero or median(own) < _LEAST_MEDIAN * fmean(nonzero):
        raise CannotTellError("The baseline mostly rounds alike in decode and in prefill.")
    typical = fmean(nonzero)
    noises, unrepeated, repeated, extra = [], [], [], []  # By prompt.
    for ours, theirs, differences in prompts:
        our_noise = _noise(ours, typical)
        noises.append(our_noise)
        extra.append(_noise(theirs, our_noise) - our_noise)
        # Two independent differences are as large added as subtracted: the root of two times one.
        unrepeated.append(fmean(abs(a - b) for a, b in differences) / math.sqrt(2))
        repeated.append(fmean(abs(a + b) for a, b in differences) / math.sqrt(2) - unrepeated[-1])
    return Drift(
        prompts=len(prompts),
        steps=sum(len(ours) + len(theirs) for ours, theirs, _ in prompts),
        baseline_noise=fmean(noises),
        noise=max(fmean(noises), fmean(unrepeated)),
        repeated_error=_estimate(repeated),
        extra_noise=_estimate(extra),
        worst_steps=_worst(across) / _worst(own),
    )
