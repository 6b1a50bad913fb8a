"""What a route's check and benchmark return."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """One clause of a contract, and whether it held."""

    check: str
    passed: bool
    detail: str = ""
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Timing:
    """Microseconds a call, by kernel. The fields' names are the keys of `bench --json`."""

    case: str
    tokens: int
    served: bool  # Whether the route takes this case, or leaves it to the stock kernel.
    stock: str | None  # None if there is no baseline. Then `spaced` is empty.
    ours: str
    chained: dict[str, float]  # With PDL overlap: one call directly follows another.
    spaced: dict[str, float]  # Without it: an ordinary kernel runs between them.

    @property
    def speedups(self) -> tuple[float, ...]:
        if self.stock is None:
            return ()
        return tuple(times[self.stock] / times[self.ours] for times in (self.chained, self.spaced))
