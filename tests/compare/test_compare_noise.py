"""The default verdict, on stubs whose log-probabilities round at random."""

import random
from pathlib import Path

import pytest

from kernel_routes.compare import drift

WORDS = "abcde"


def model(*, error=0.0, decode=0.04, prefill=0.04, seed=0, gives_ids=True, glitch=0.0):
    """A stub's replies. A token is a character, and it always writes "a".

    `error` depends on the context alone, as a changed weight's does. Rounding also depends on
    `seed`, and on whether the step is decoded or scored, unless `prefill` is None.
    """

    def step(context, is_scored):
        path = is_scored and prefill is not None
        weights, rounding = random.Random(context), random.Random(f"{context} {seed} {path}")
        rare = glitch * (context == "Claim: the square root of 2 is irrational.\nProof.aaa")
        return {
            word: -rank
            - rare
            + weights.gauss(0, error)
            + rounding.gauss(0, [decode, prefill][path])
            for rank, word in enumerate(WORDS, start=1)
        }

    def reply(body):
        text = body["prompt"]
        text = text if isinstance(text, str) else "".join(map(chr, text))
        whole, echo = text + "a" * body["max_tokens"], body.get("echo", False)
        first = max(0, len(whole) - 40) if echo else len(text)
        tops = [step(whole[:end], echo) for end in range(first, len(whole))]
        found = {"tokens": [*whole[first:]], "top_logprobs": tops}
        found["token_logprobs"] = [top["a"] for top in tops]
        ids = {"prompt_token_ids": [*map(ord, text)], "token_ids": [*map(ord, whole[len(text) :])]}
        return 200, {"choices": [{"logprobs": found} | (ids if gives_ids else {})]}

    return reply


@pytest.fixture
def judge(stub, compare):
    def run(baseline, candidate, *flags):
        servers = stub(fault=baseline), stub(fault=candidate)
        return compare(*servers, "--max-tokens=24", *flags, tolerance=None)

    return run


@pytest.mark.parametrize(
    ("candidate", "status", "reason"),
    [
        ({}, 0, "would have been caught"),
        ({"gives_ids": False}, 0, "would have been caught"),
        ({"prefill": None}, 0, "would have been caught"),  # Invariant, so its rounding repeats.
        ({"error": 0.045}, 1, "Rejected. The repeated error"),
        ({"decode": 0.052, "prefill": 0.052}, 0, "would have been caught"),  # As `auto` in vLLM.
        ({"decode": 0.085}, 1, "Rejected. The extra noise"),
        ({"glitch": 1.5}, 1, "Rejected. The largest gap"),
    ],
)
def test_gaps_that_a_fixed_limit_would_pass(judge, candidate, status, reason):
    baseline = model(gives_ids=candidate.get("gives_ids", True))
    found = judge(baseline, model(seed=1, **candidate))
    assert found.saved["agreement"]["candidate"]["mean_gap"] < 0.125
    assert (found.status, reason in found.out) == (status, True), found.out


def test_the_limit_follows_the_noise(judge):
    for noise, status in ((0.004, 1), (0.04, 0)):
        rounding = {"decode": noise, "prefill": noise}
        assert judge(model(**rounding), model(seed=1, error=0.006, **rounding)).status == status


def refuse_echo(reply):
    return lambda body: (400, {"error": "no echo"}) if body.get("echo") else reply(body)


@pytest.mark.parametrize(
    ("wrap", "options", "reason"),
    [
        (refuse_echo, {}, "Scoring needs `echo`"),
        (lambda reply: reply, {"prefill": None}, "rounds alike in decode and in prefill"),
    ],
)
def test_with_no_noise_to_go_by_it_tells_only_the_plain_cases(judge, wrap, options, reason):
    def against(**candidate):
        return judge(wrap(model(**options)), wrap(model(**options, **candidate)))

    assert [against().status, against(error=0.5).status] == [0, 1]
    found = against(seed=1)
    assert found.status == 2
    assert reason in found.out


def test_little_evidence_is_no_admission(judge):
    found = judge(model(), model(seed=1, error=0.03), "--max-tokens=2")
    assert (found.status, "Give more prompts" in found.out) == (2, True), found.out
    Path("p.txt").write_text("one\ntwo\n" + "long " * 300)
    assert "Only 2 prompts could be scored" in judge(model(), model(seed=1), "--prompts=p.txt").out


def test_the_quantile_is_students():
    assert [*map(drift._students_t, (7, 15, 120))] == pytest.approx([1.895, 1.753, 1.658], rel=2e-3)
