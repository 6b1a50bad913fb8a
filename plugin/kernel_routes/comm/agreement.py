"""Set-up steps that succeed on every rank or fail on every rank."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class UnavailableError(Exception):
    """A transport cannot be used. Every rank raises this at the same step, with the same reason."""


def on_every_rank(group: dist.ProcessGroup, step: Callable[[], T]) -> list[T]:
    """Each rank's result, which must pickle. The step may itself call this."""
    try:
        mine: tuple[Any, str | None] = step(), None
    except UnavailableError:
        raise
    except Exception as error:  # Whatever it is, the other ranks must hear of it.
        mine = None, str(error) or type(error).__name__
    results: list[Any] = [None] * group.size()
    dist.all_gather_object(results, mine, group)
    failures = {rank: reason for rank, (_, reason) in enumerate(results) if reason is not None}
    if failures:
        rank, reason = min(failures.items())
        is_common = len(failures) == len(results)
        raise UnavailableError(reason if is_common else f"on rank {rank}, {reason}")
    return [value for value, _ in results]
