"""The default verdict, on stubs whose log-probabilities round at random."""

import random
from pathlib import Path

import pytest

from kernel_routes.compare import drift

WORDS = "abcde"


def model(
    *, error=0.0, decode=0.04, prefill=0.04, early=0.0, edge=0.0, seed=0, gives_ids=True, glitch=0.0
):
    """A stub's replies. A token is a character, and it always writes "a".

    `error` depends on the context less its start, as a changed weight's does. Rounding depends on
    all of it, on `seed`, and on whether the step is decoded or scored, unless `prefill` is None.
    `early` is rounding that decode and prefill share, and `edge` an error at every 16th position.
    """

    def step(context, is_scored):
        path = is_scored and prefill is not None
        weights = random.Random((meaning := context.lstrip()).lstrip(meaning[:1]))
        shared, rounding = (random.Random(f"{context} {seed} {way}") for way in (None, path))
        rare = glitch * (context == "Claim: the square root of 2 is irrational.\nProof.aaa")
        return {
            word: -rank
            - rare
            + weights.gauss(0, error)
            + shared.gauss(0, edge if edge and len(context) % 16 == 0 else early)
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
        ({"error": 0.045, "gives_ids": False}, 1, "Rejected. The repeated error"),
        ({"decode": 0.052, "prefill": 0.052}, 0, "would have been caught"),  # As `auto` in vLLM.
        ({"decode": 0.085}, 1, "Rejected. The extra noise"),
        ({"prefill": 0.09}, 1, "Rejected. The extra noise"),
        ({"decode": 0.085, "early": 0.06}, 1, "Rejected. The extra noise"),
        ({"edge": 0.6}, 1, "In their worst steps"),
        ({"early": 0.13}, 2, "may be coarser arithmetic"),
        ({"glitch": 1.0}, 1, "Rejected. The largest gap"),
    ],
)
def test_gaps_that_a_fixed_limit_would_pass(judge, candidate, status, reason):
    baseline = model(gives_ids=candidate.get("gives_ids", True))
    found = judge(baseline, model(seed=1, **candidate))
    assert found.saved["agreement"]["candidate"]["mean_gap"] < 0.125
    assert (found.status, reason in found.out) == (status, True), found.out


def test_rounding_that_decode_and_prefill_share_is_no_changed_weight(judge):
    """As `auto` on a GPU, whose norms round elsewhere from the first layer on."""
    baseline = model(decode=0.02, prefill=0.02, early=0.03)

    def against(**changes):
        return judge(baseline, model(decode=0.028, prefill=0.028, seed=1, **changes))

    assert against(early=0.025).status == 0
    assert "Rejected. The repeated error" in against(early=0.025, error=0.04).out
    assert against(early=0.065).status == 2
    assert "Rejected. In their worst steps" in against(early=0.15).out


def test_a_text_that_fills_the_context_is_scored_too(judge):
    def with_a_limit(reply):
        def limited(body):
            is_too_long = len(body["prompt"]) + body["max_tokens"] > len("prompt 0") + 24
            return (400, {"error": "too long"}) if is_too_long else reply(body)

        return limited

    Path("p.txt").write_text("".join(f"prompt {digit:x}\n" for digit in range(16)))
    found = judge(with_a_limit(model()), with_a_limit(model(seed=1)), "--prompts=p.txt")
    assert (found.status, found.saved["drift"]["prompts"]) == (0, 16), found.out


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
    found = judge(model(), model(seed=1, error=0.03), "--max-tokens=3")
    assert (found.status, "Give more prompts" in found.out) == (2, True), found.out
    Path("p.txt").write_text("one\ntwo\n" + "long " * 300)
    assert "Only 2 prompts could be scored" in judge(model(), model(seed=1), "--prompts=p.txt").out


def test_the_quantile_is_students():
    assert [*map(drift._students_t, (7, 15, 120))] == pytest.approx([1.895, 1.753, 1.658], rel=2e-3)
