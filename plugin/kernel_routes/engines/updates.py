"""Wrappers for the engines' methods that write weights, wipe them, or ask for their storage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kernel_routes.errors import RouteError
from kernel_routes.weights import store, values
from kernel_routes.weights.activity import NOW, updating

Original = Callable[..., Any]
REFUSAL = "A weight update ran out of memory, so nothing is served until one succeeds."
ON_SUCCESS: list[Callable[[], None]] = []  # Called after each outermost update.
_NAMES_SHOWN = 5


@dataclass
class UpdateLog:
    writes: int = 0  # Rises with each call that may have written weights.
    # Why no weight took a tensor, by its name, until that is reported. Raising in a loader would
    # stop SGLang, and leave vLLM's layers half replaced.
    rejected: dict[str, str] = field(default_factory=dict)


LOG = UpdateLog()


def version() -> tuple[int, int]:
    """Changes with each update in this process, and with a write to a stored weight."""
    return LOG.writes, NOW.changes


def reject(name: str, reason: str) -> None:
    """Fails the update that is under way, once its other tensors are loaded."""
    LOG.rejected[name] = reason


def take_rejection() -> str | None:
    named = [f"{name} ({reason})" for name, reason in LOG.rejected.items()]
    LOG.rejected.clear()
    if not named:
        return None
    shown = ", ".join(named[:_NAMES_SHOWN])
    if len(named) > _NAMES_SHOWN:
        shown += f" and {len(named) - _NAMES_SHOWN} more"
    return f"No weight took {shown}. Any other tensors were loaded, so push all the weights again."


def raise_if_failed() -> None:
    """Ends an update call that no other rank needs to hear of."""
    if failure := NOW.take_failure():
        raise RouteError(f"{failure} {REFUSAL}")
    if rejection := take_rejection():
        raise RouteError(rejection)


def run(update: Callable[[], Any], *, is_whole: bool) -> Any:
    """Runs an update, which may write any of the weights, also by means that torch cannot see.

    If it runs out of memory, this sets NOW.failure and does not raise. Packed copies of weights
    that are kept unpacked are refreshed at the next step, or at once if the update `is_whole`.
    """
    stores = store.all_stores()
    result = None
    LOG.writes += 1
    with updating():
        try:
            result = update()
        except torch.OutOfMemoryError as error:
            # The engine's own allocation failed, so any of the weights may be half written.
            lost = [each.lose_all() for each in stores]
            if not any(lost):
                raise
            NOW.failure = f"There is no memory for the update. {error}"
        except Exception as error:
            # A rejection may be the cause, and must not be left for the next update.
            if rejection := take_rejection():
                raise RouteError(f"{rejection} The engine then failed: {error}") from error
            raise
        finally:
            for each in stores:
                each.invalidate()
        if NOW.updates == 1:  # This is the outermost update.
            values.flush_all()
            if is_whole:
                for each in stores:
                    each.refresh()
    # SGLang returns its failures in the result, and does not raise them.
    has_failed = NOW.failure or LOG.rejected or not getattr(result, "success", True)
    if not NOW.updates and not has_failed:
        for notify in ON_SUCCESS:
            notify()
    return result


def has_lost_writes() -> bool:
    return any(each.has_lost_writes() for each in store.all_stores())


class Outcome(NamedTuple):
    """How an update went on one rank, or on all."""

    failure: str | None  # The message, if it ran out of memory.
    rejection: str | None  # The message, if no weight took one of its tensors.
    has_lost_writes: bool

    @classmethod
    def take(cls, *, has_ended: bool = True) -> "Outcome":
        rejection = take_rejection() if has_ended else None
        return cls(NOW.take_failure(), rejection, has_lost_writes())

    @classmethod
    def merge(cls, ranks: Sequence["Outcome"]) -> "Outcome":
        failure = next((rank.failure for rank in ranks if rank.failure), None)
        rejection = next((rank.rejection for rank in ranks if rank.rejection), None)
        return cls(failure, rejection, any(rank.has_lost_writes for rank in ranks))


def before_sleep(original: Original, *args: Any, **kwargs: Any) -> Any:
    values.flush_all()
    return original(*args, **kwargs)


def after_wake() -> None:
    for each in store.all_stores():
        each.notice_wipes()
