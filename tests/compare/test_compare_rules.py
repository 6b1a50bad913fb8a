import dataclasses

import pytest

from kernel_routes.compare import scores, verdict
from kernel_routes.compare.agreement import Divergence, measure
from kernel_routes.compare.server import Completion
from kernel_routes.compare.verdict import Outcome, Verdict

ADMITTED, REJECTED, UNDECIDED = Outcome
FRAGMENT = "\ufffd"


def greedy(*steps):
    return {0: Completion([max(step, key=step.get) for step in steps], list(steps), 1.0)}


def test_gaps_end_at_the_divergence():
    found = measure(
        greedy({"a": -1}, {"b": -1, "c": -1.25}, {"d": -1}),
        greedy({"a": -1}, {"b": -1.25, "c": -1}, {"d": -9}),
    )
    assert found.first_divergence == Divergence(1, 2, "b", "c")
    assert (found.matching_tokens, found.tokens, found.steps, found.strays) == (1, 3, 2, 0)
    assert (found.mean_gap, found.largest_gap) == (0.125, 0.25)


def test_an_unlisted_token_counts_by_the_least_that_it_moved():
    found = measure(greedy({"a": -1, "b": -4}), greedy({"z": -1, "b": -4}))
    assert (found.mean_gap, found.strays) == (2, 1)


def test_an_early_end_is_a_stray():
    found = measure(greedy({"a": -1}, {"b": -1}), greedy({"a": -1}))
    assert (found.first_divergence, found.strays) == (Divergence(1, 2, "b", None), 1)


def test_fragments_of_characters_are_not_taken_for_one_token():
    found = measure(
        greedy({"a": -1, FRAGMENT: -2}, {FRAGMENT: -1, "b": -2}, {"c": -1, "d": -8}),
        greedy({"a": -1, FRAGMENT: -7}, {FRAGMENT: -1, "b": -2}, {"e": -1, "d": -2}),
    )
    assert (found.steps, found.largest_gap, found.strays, found.equal_bits) == (2, 0, 0, False)


def agreement(**changes):
    same = {index: greedy({"a": -1}, {"b": -1})[0] for index in range(20)}
    return dataclasses.replace(measure(same, same), **changes)


@pytest.mark.parametrize(
    ("candidate", "noise", "outcome"),
    [
        ({"mean_gap": 0.125, "largest_gap": 1, "strays": 2}, {}, ADMITTED),
        ({"mean_gap": 0.13}, {}, REJECTED),
        ({"largest_gap": 1.1}, {}, REJECTED),
        ({"strays": 3}, {}, REJECTED),
        ({"mean_gap": 0.4}, {"mean_gap": 0.2}, ADMITTED),
        ({"largest_gap": 3}, {"largest_gap": 1.5}, ADMITTED),
        ({"strays": 4}, {"strays": 1}, ADMITTED),
        ({}, {"mean_gap": 0.3}, UNDECIDED),
        ({"mean_gap": 0.7}, {"mean_gap": 0.3}, REJECTED),
        ({}, {"strays": 9}, UNDECIDED),
        ({"steps": 15}, {}, UNDECIDED),
        ({"steps": 1, "mean_gap": 3}, {}, REJECTED),
    ],
)
def test_limits_on_gaps(candidate, noise, outcome):
    noises = [agreement(), agreement(**noise)]
    found = verdict.on_gaps(agreement(**candidate), noises, verdict.DEFAULT_TOLERANCE)
    assert found.outcome is outcome


def test_equal_bits_on_too_few_steps_prove_nothing():
    assert verdict.on_bits(agreement(steps=15), [agreement()]).outcome is UNDECIDED


def task_run(right, wrong, higher_is_better=True, names=("task",)):
    metric = {"higher_is_better": higher_is_better, "documents": [1] * right + [0] * wrong}
    return dict.fromkeys(names, metric)


def test_intervals_are_paired_and_repeats_do_not_count_as_documents():
    (score,) = scores.compare([task_run(50, 50)] * 3, [task_run(46, 54)] * 3)
    assert dataclasses.astuple(score.baseline) == pytest.approx((0.5, 0.0985), abs=1e-4)
    assert dataclasses.astuple(score.difference) == pytest.approx((-0.04, 0.0386), abs=1e-4)


def test_more_scores_widen_each_interval():
    runs = [task_run(50, 50, names="ab")]
    assert scores.compare(runs, runs)[0].baseline.half_width == pytest.approx(0.1126, abs=1e-4)


@pytest.mark.parametrize(
    ("baseline", "candidate", "outcome"),
    [
        (task_run(50, 50), task_run(49, 51), ADMITTED),
        (task_run(50, 50), task_run(47, 53), UNDECIDED),
        (task_run(50, 50), task_run(40, 60), REJECTED),
        (task_run(50, 50), task_run(60, 40), ADMITTED),
        (task_run(50, 50, False), task_run(60, 40, False), REJECTED),
        (task_run(5, 4), task_run(5, 4), UNDECIDED),
    ],
)
def test_limits_on_scores(baseline, candidate, outcome):
    (score,) = scores.compare([baseline], [candidate])
    assert verdict.on_score(score, margin=0.05).outcome is outcome


def test_a_rejection_outranks_doubt_and_doubt_an_admission():
    yes, no, doubt = (Verdict(outcome, outcome.name) for outcome in Outcome)
    assert verdict.combined([yes, doubt, no]) == no
    assert verdict.combined([yes, doubt]) == doubt
