"""How closely two runs over the same prompts agree."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from kernel_routes.compare.server import Completion

Run = Mapping[int, Completion]


@dataclass(frozen=True)
class Divergence:
    """Prompts and tokens count from 1. None stands for the end of the text."""

    prompt: int
    token: int
    expected: str | None
    found: str | None


@dataclass(frozen=True)
class Agreement:
    prompts: int
    matching_prompts: int
    tokens: int
    matching_tokens: int
    first_divergence: Divergence | None
    # Up to and including a prompt's divergence. After it, the two runs have different contexts.
    steps: int
    mean_gap: float
    largest_gap: float
    # Prompts that part on a token which the other run did not list among its likeliest.
    strays: int
    equal_bits: bool


def is_fragment(token: str) -> bool:
    """Parts of a character, of which many share one text."""
    return not token or "\ufffd" in token


def step_gap(ours: Mapping[str, float], theirs: Mapping[str, float]) -> float | None:
    gaps = []
    for token in {**ours, **theirs}:
        if is_fragment(token):
            continue
        if token in ours and token in theirs:
            gaps.append(abs(ours[token] - theirs[token]))
        else:  # A token that a list lacks is at most as likely as that list's last.
            listed, other = (ours, theirs) if token in ours else (theirs, ours)
            gaps.append(max(0.0, listed[token] - min(other.values())))
    return fmean(gaps) if gaps else None


def _common_length(ours: list[str], theirs: list[str]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def measure(reference: Run, other: Run) -> Agreement:
    """Over the prompts that both runs finished."""
    pairs = {i: (reference[i], other[i]) for i in sorted(reference.keys() & other.keys())}
    gaps: list[float] = []
    divergences = []
    matching = strays = 0
    for index, (ours, theirs) in pairs.items():
        common = _common_length(ours.tokens, theirs.tokens)
        matching += common
        # After a fragment the contexts may differ unseen.
        known = next((i for i in range(common) if is_fragment(ours.tokens[i])), common)
        steps = map(step_gap, ours.likeliest[: known + 1], theirs.likeliest)
        gaps += (gap for gap in steps if gap is not None)
        if ours.tokens != theirs.tokens:
            expected = ours.tokens[common] if common < len(ours.tokens) else None
            found = theirs.tokens[common] if common < len(theirs.tokens) else None
            divergences.append(Divergence(index + 1, common + 1, expected, found))
            is_unlisted = (
                expected is None
                or found is None
                or expected not in theirs.likeliest[common]
                or found not in ours.likeliest[common]
            )
            if known == common and is_unlisted:
                strays += 1
    return Agreement(
        prompts=len(pairs),
        matching_prompts=len(pairs) - len(divergences),
        tokens=sum(max(len(a.tokens), len(b.tokens)) for a, b in pairs.values()),
        matching_tokens=matching,
        first_divergence=min(divergences, key=lambda each: each.token, default=None),
        steps=len(gaps),
        mean_gap=fmean(gaps or [0.0]),
        largest_gap=max(gaps, default=0.0),
        strays=strays,
        equal_bits=not divergences and all(a.likeliest == b.likeliest for a, b in pairs.values()),
    )
