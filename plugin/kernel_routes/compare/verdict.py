"""The rules that admit or reject a candidate. docs/compare.md states them."""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernel_routes.compare.agreement import Agreement
from kernel_routes.compare.drift import Drift
from kernel_routes.compare.scores import CONFIDENCE, Estimate, Score

# The spacing of BF16 logits between 16 and 32, where a trained model's largest lie.
DEFAULT_TOLERANCE = 0.125
_EQUAL = "Every token and log-probability is equal."
_NOISE_FACTOR = 2
_MOST_NOISE = _NOISE_FACTOR * DEFAULT_TOLERANCE
_OUTLIER_FACTOR = 8
_STRAY_SHARE = 0.1
_LEAST_STEPS = 16
_LEAST_DOCUMENTS = 10
# As shares of the rounding noise. A lossless change repeats a little, since what comes before the
# first attention depends on the token alone.
_ALLOWED_ERROR = 0.15
# As a share of the baseline's noise. Its GEMMs may round alike both times, as cuBLAS's often do,
# and a lossless candidate's differently, which has shown up to 43%.
_ALLOWED_EXTRA_NOISE = 0.5
# Rounding that the baseline's decode and prefill share is missing from its noise. So between these
# two, a coarser kernel cannot be told from a model whose first layer weighs much.
_ALLOWED_WORST_STEPS, _MOST_WORST_STEPS = 2, 4


class Outcome(enum.IntEnum):
    """The values are the exit statuses."""

    ADMITTED = 0
    REJECTED = 1
    UNDECIDED = 2


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str


def _admit_on_evidence(candidate: Agreement, reason: str) -> Verdict:
    if candidate.steps < _LEAST_STEPS:
        return Verdict(
            Outcome.UNDECIDED,
            f"Only {candidate.steps} steps could be compared, and {_LEAST_STEPS} are needed. "
            "Give more prompts, or raise --max-tokens.",
        )
    return Verdict(Outcome.ADMITTED, reason)


def on_bits(candidate: Agreement, noise: Sequence[Agreement]) -> Verdict:
    if not all(each.equal_bits for each in noise):
        return Verdict(
            Outcome.UNDECIDED,
            "The baseline does not repeat its own bits. Try --concurrency 1 with prefix caching "
            "off, or serve it in a batch-invariant mode.",
        )
    if not candidate.equal_bits:
        return Verdict(Outcome.REJECTED, "The baseline repeats its bits; the candidate's differ.")
    return _admit_on_evidence(candidate, _EQUAL)


def on_gaps(candidate: Agreement, noise: Sequence[Agreement], tolerance: float) -> Verdict:
    mean_noise = max(each.mean_gap for each in noise)
    mean_limit = max(tolerance, _NOISE_FACTOR * mean_noise)
    largest_limit = max(
        _OUTLIER_FACTOR * mean_limit, _NOISE_FACTOR * max(each.largest_gap for each in noise)
    )
    stray_limit = _NOISE_FACTOR * max(each.strays for each in noise)
    stray_limit += int(_STRAY_SHARE * candidate.prompts)
    excesses = [
        f"The {name} is {value:.3g}, over the limit of {limit:.3g}."
        for name, value, limit in (
            ("mean gap", candidate.mean_gap, mean_limit),
            ("largest gap", candidate.largest_gap, largest_limit),
            ("number of strays", candidate.strays, stray_limit),
        )
        if value > limit
    ]
    if excesses:
        return Verdict(Outcome.REJECTED, " ".join(excesses))
    baseline_strays = max(each.strays for each in noise)
    if mean_noise > _MOST_NOISE and mean_noise > tolerance:
        return Verdict(
            Outcome.UNDECIDED,
            f"The baseline's mean gap from itself is {mean_noise:.3g}, which would hide a fault.",
        )
    if baseline_strays and stray_limit >= candidate.prompts:
        return Verdict(
            Outcome.UNDECIDED,
            f"The baseline strays from itself on {baseline_strays} prompts. Is it sampling?",
        )
    reason = f"The mean gap is {candidate.mean_gap:.3g}, within the limit of {mean_limit:.3g}."
    return _admit_on_evidence(candidate, reason)


def without_noise(candidate: Agreement, noise: Sequence[Agreement], cause: str) -> Verdict:
    """Only equal bits or a gross change can then be told."""
    if candidate.equal_bits:
        return _admit_on_evidence(candidate, _EQUAL)
    coarse = on_gaps(candidate, noise, DEFAULT_TOLERANCE)
    if coarse.outcome is not Outcome.ADMITTED:
        return coarse
    return Verdict(
        Outcome.UNDECIDED,
        f"{cause} So a mean gap of {candidate.mean_gap:.3g} cannot be told from rounding. "
        "--tolerance sets a fixed limit instead.",
    )


def _on_estimate(
    name: str, found: Estimate, allowed: float, noise: float, of: str, caught: float
) -> Verdict:
    """`of` names the noise. `caught` is the share of it that would read as twice `allowed`."""
    mean, width = found.mean / noise, found.half_width / noise
    if mean - width > allowed:
        return Verdict(
            Outcome.REJECTED,
            f"The {name} is {mean:.0%} of {of}, and with {CONFIDENCE:.0%} "
            f"confidence over the {allowed:.0%} that rounding may explain.",
        )
    if mean + width > 2 * allowed:
        return Verdict(
            Outcome.UNDECIDED,
            f"The {name} may be {mean + width:.0%} of {of}, and admission needs "
            f"{2 * allowed:.0%} at most. Give more prompts, or raise --max-tokens.",
        )
    return Verdict(
        Outcome.ADMITTED,
        f"Any {name} that by itself makes a mean gap of {caught * noise:.2g} would have been "
        f"caught with {CONFIDENCE:.0%} confidence.",
    )


def _on_worst_steps(ratio: float) -> list[Verdict]:
    found = f"In their worst steps the servers differ by {ratio:.1f} times the baseline's noise"
    if ratio > _MOST_WORST_STEPS:
        return [
            Verdict(Outcome.REJECTED, f"{found}, and rounding may explain {_MOST_WORST_STEPS}.")
        ]
    doubt = f"{found}. That may be coarser arithmetic, or only other rounding."
    return [Verdict(Outcome.UNDECIDED, doubt)] if ratio > _ALLOWED_WORST_STEPS else []


def on_drift(drift: Drift, candidate: Agreement, noise: Sequence[Agreement]) -> Verdict:
    # Gaps add as squares, and a repeated error counts twice in drift.py's sum.
    error = math.sqrt(((1 + 2 * _ALLOWED_ERROR) ** 2 - 1) / 2)
    extra = math.sqrt((1 + 2 * _ALLOWED_EXTRA_NOISE) ** 2 - 1)
    rounding = drift.noise, "the rounding noise"
    baselines = drift.baseline_noise, "the baseline's noise"
    verdicts = [
        _on_estimate("repeated error", drift.repeated_error, _ALLOWED_ERROR, *rounding, error),
        _on_estimate("extra noise", drift.extra_noise, _ALLOWED_EXTRA_NOISE, *baselines, extra),
        *_on_worst_steps(drift.worst_steps),
    ]
    # Means would hide a rare fault, and scoring would not show a wrong choice of token.
    coarse = on_gaps(candidate, noise, min(_NOISE_FACTOR * drift.noise, _MOST_NOISE))
    return combined(verdicts if coarse.outcome is Outcome.ADMITTED else [*verdicts, coarse])


def on_score(score: Score, margin: float) -> Verdict:
    if score.documents < _LEAST_DOCUMENTS:
        reason = f"{score.name} has {score.documents} documents, and needs {_LEAST_DOCUMENTS}."
        return Verdict(Outcome.UNDECIDED, reason)
    loss = -score.difference.mean if score.higher_is_better else score.difference.mean
    width = score.difference.half_width
    if loss - width > 0:
        return Verdict(Outcome.REJECTED, f"{score.name} is worse by {loss:.3g} +/- {width:.3g}.")
    if loss + width > margin:
        return Verdict(
            Outcome.UNDECIDED,
            f"{score.name} may be worse by {loss + width:.3g}, which is over --margin. "
            "More documents or repeats would narrow that.",
        )
    return Verdict(Outcome.ADMITTED, f"No score's interval reaches a loss of {margin:g}.")


def combined(verdicts: Iterable[Verdict]) -> Verdict:
    """One rejection decides, and an admission needs them all."""
    distinct = list(dict.fromkeys(verdicts))
    order = (Outcome.REJECTED, Outcome.UNDECIDED, Outcome.ADMITTED)
    outcome = min((each.outcome for each in distinct), key=order.index)
    return Verdict(outcome, " ".join(each.reason for each in distinct if each.outcome is outcome))
