"""What this process is doing with its weights, which decides what a use of a freed one means."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

_is_serving = contextvars.ContextVar("is_serving", default=False)


@dataclass
class Activity:
    # Some loaders write from a pool of threads.
    lock: threading.RLock = field(default_factory=threading.RLock)
    changes: int = 0  # Values can turn stale or lose a write only as this rises.
    updates: int = 0  # How many update calls are under way, one inside another.
    is_supervised: bool = False  # The engine will ask how the present call went.
    failure: str | None = None  # Of a write within either, until it is reported.
    # The engine turns requests away while writes are lost. It may still run empty batches.
    is_gated: bool = False
    mispacked: list[str] = field(default_factory=list)  # The weights that failed the self-check.

    @property
    def is_in_engines_call(self) -> bool:
        return bool(self.updates) or self.is_supervised

    def take_failure(self) -> str | None:
        failure, self.failure = self.failure, None
        return failure

    def report_out_of_memory(self, weight: str, error: Exception) -> None:
        """Raises, unless an update call is under way, whose ranks must stay in step."""
        cause = str(error).partition(". GPU ")[0]
        failure = f"There is no memory to update {weight}. {cause}"
        if not self.is_in_engines_call:
            raise type(error)(failure) from error
        self.failure = self.failure or failure


NOW = Activity()


def is_serving() -> bool:
    return _is_serving.get()


@contextlib.contextmanager
def serving(is_on: bool = True) -> Iterator[None]:
    """While the model runs, a weight that is read is taken to be read in every step."""
    token = _is_serving.set(is_on)
    try:
        yield
    finally:
        _is_serving.reset(token)


@contextlib.contextmanager
def updating() -> Iterator[None]:
    """Here a write that finds no memory is dropped and noted, so that all ranks stay in step."""
    NOW.updates += 1
    try:
        with serving(False):
            yield
    finally:
        NOW.updates -= 1
