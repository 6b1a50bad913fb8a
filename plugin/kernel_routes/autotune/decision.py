"""From timings to choices. These are pure functions, so equal timings give equal choices."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# The names of the kernels that are timed. Any other name is a tile of ours.
STOCK = "stock"
DEFAULT = "default"  # Our kernel with its default tile.
Timings = Mapping[str, float]  # Microseconds, by name.
Times = Mapping[int, Timings]  # By tokens.

LEAST_GAIN = 1.02  # Below this, a difference is noise.
_MUST_WIN_UP_TO = 16  # Tokens.
# A share of the stock path's speed, on which a freed weight cannot fall back. Where cuBLAS has the
# faster instructions, all shapes are near a half at 512 tokens, so a limit there would be noisy.
_LEAST_SPEED_IF_FREED = 0.4
_MOST_DRIFT = 1.1  # The factor by which two rounds may differ.
_RESOLUTION = 0.5  # Microseconds, allowed on top of that.
_BUSY_PACE = 1.15


@dataclass(frozen=True)
class Round:
    times: Times
    pace: float  # Microseconds for a fixed piece of work, which other users of the GPU slow down.


@dataclass(frozen=True)
class Verdict:
    why_not: str | None = None  # Why layers of this shape stay with the engine.
    why_not_freed: str | None = None  # The same, for layers whose unpacked weight would be freed.
    max_tokens: int = 0  # Past this, the engine's kernel is faster on a kept unpacked weight.

    def unsupported_reason(self, *, is_freed: bool) -> str | None:
        return self.why_not or (self.why_not_freed if is_freed else None)


UNMEASURED = Verdict("start-up has not timed its shape")


def best(timings: Timings) -> str:
    """The first of ours that is within the noise of the fastest, so that noise seldom decides."""
    ours = {name: time for name, time in timings.items() if name != STOCK}
    return next(name for name, time in ours.items() if time <= LEAST_GAIN * min(ours.values()))


def speedup(timings: Timings) -> float:
    return timings[STOCK] / timings[best(timings)]


def decide(on_each_gpu: Iterable[Times]) -> Verdict:
    """Where ranks have unlike GPUs, the worst result counts."""
    speedups: dict[int, float] = {}
    for times in on_each_gpu:
        for tokens, timings in sorted(times.items()):
            speedups[tokens] = min(speedup(timings), speedups.get(tokens, math.inf))

    def why(losses: list[int]) -> str | None:
        if not losses:
            return None
        tokens = losses[0]
        return (
            f"start-up timed it at {speedups[tokens]:.2f}x the stock path's speed, "
            f"at {tokens} tokens"
        )

    losses = [tokens for tokens in speedups if speedups[tokens] < LEAST_GAIN]
    first_loss = min(losses, default=math.inf)
    return Verdict(
        why_not=why([tokens for tokens in losses if tokens <= _MUST_WIN_UP_TO]),
        why_not_freed=why([n for n in losses if speedups[n] < _LEAST_SPEED_IF_FREED]),
        max_tokens=max((tokens for tokens in speedups if tokens < first_loss), default=0),
    )


def agree(first: Round, second: Round) -> bool:
    """Whether the times that decide were repeated."""
    pairs = [(first.pace, second.pace)]
    for tokens, timings in first.times.items():
        again = second.times[tokens]
        pairs += [(timings[name], again[name]) for name in (STOCK, best(timings), best(again))]
    return all(max(pair) <= _MOST_DRIFT * min(pair) + _RESOLUTION for pair in pairs)


def fastest(*rounds: Round) -> Round:
    """The least of each time, since whatever disturbs a timing makes it longer."""
    times = {
        tokens: {name: min(each.times[tokens][name] for each in rounds) for name in timings}
        for tokens, timings in rounds[0].times.items()
    }
    return Round(times, min(each.pace for each in rounds))


def was_busy(then: Round, pace_now: float) -> bool:
    """A steady load repeats its timings, and shows only against a quieter moment."""
    return then.pace > _BUSY_PACE * pace_now
