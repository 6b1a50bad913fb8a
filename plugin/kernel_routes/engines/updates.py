"""Wrappers for the engines' methods that write weights, wipe them, or ask for their storage."""

from collections.abc import Callable
from typing import Any

import torch

from kernel_routes.weights import store, values
from kernel_routes.weights.activity import NOW, updating

Original = Callable[..., Any]
REFUSAL = "A weight update ran out of memory, so nothing is served until one succeeds."
ON_SUCCESS: list[Callable[[], None]] = []  # Called after each outermost update.


def run(update: Callable[[], Any], *, is_whole: bool) -> Any:
    """It may write only part of the weights, and behind torch's back. NOW.failure says how it went.

    Copies beside originals wait for the next step, unless the update `is_whole`.
    """
    stores, result = store.all_stores(), None
    with updating():
        try:
            result = update()
        except torch.OutOfMemoryError as error:  # The engine's own, after who knows which writes.
            if not sum(each.lose_all() for each in stores):
                raise
            NOW.failure = f"There is no memory for the update. {error}"
        finally:
            for each in stores:
                each.invalidate()
        if NOW.updates == 1:
            values.settle_all()
            for each in stores if is_whole else ():
                each.refresh()
    # SGLang answers a failure, and does not raise it.
    if not NOW.updates and not NOW.failure and getattr(result, "success", True):
        for notify in ON_SUCCESS:
            notify()
    return result


def has_lost_writes() -> bool:
    return any(each.has_lost_writes() for each in store.all_stores())


def before_sleep(original: Original, *args: Any, **kwargs: Any) -> Any:
    values.settle_all()
    return original(*args, **kwargs)


def after_wake() -> None:
    for each in store.all_stores():
        each.notice_wipes()
