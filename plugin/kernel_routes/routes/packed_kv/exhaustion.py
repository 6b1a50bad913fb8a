"""What both engines do when the overflow pool has no more host memory to grow into.

All ranks learn of a shortage in the same call of `reserve`, and only then wait for the step to see
whether it lost a slot. If it did, the engine drops that step's results, empties the cache and
computes its requests again. That frees the entries of finished requests, which is often enough.
"""

import enum
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from kernel_routes import envs
from kernel_routes.formats import kv_cache
from kernel_routes.formats.kv_cache import PackedKVCache
from kernel_routes.formats.kv_pool import PoolStats
from kernel_routes.layers.attention.paged import PagedAttention

_ADVICE = f"Free host memory, raise {envs.MAX_KV_HOST_MEMORY.name}, or leave packed-kv out."
REQUEST_ERROR = (
    "The server has no host memory left for this request's KV cache overflow, which packed-kv "
    f"needs to keep every bit. {_ADVICE}"
)
WARNING = (
    "packed-kv has no host memory left for overflow, so the KV cache was emptied. "
    f"Requests to compute again: %d. Requests that failed: %d. {_ADVICE}"
)
_SLOW_WARNING = (
    "%s slots of the KV cache did not pack, and attention reads part of most of them from host "
    "memory, which is slow. If this model often does that, add -packed-kv to %s."
)
_SLOW_FROM = 8  # Times the entries on the device. A few in host memory cost nothing.
_LOST_AT = "_kernel_routes_lost_at"


class Outcome(enum.IntEnum):
    """Of a step. The worst over the ranks holds."""

    FINE = 0
    CROWDED = 1  # Steps are slow, and emptying the cache would mend that.
    LOST_SLOTS = 2


def _least_in_group(group: Any, number: int) -> int:
    least = torch.tensor(number, device="cpu")
    dist.all_reduce(least, dist.ReduceOp.MIN, group)
    return int(least)


def _warner(log: logging.Logger, most_entries: int) -> Callable[[PoolStats], None]:
    has_warned = False

    def warn_once(stats: PoolStats) -> None:
        nonlocal has_warned
        if stats.entries_in_use > most_entries and not has_warned:
            has_warned = True
            log.warning(_SLOW_WARNING, f"{stats.entries_in_use:,}", envs.ROUTES.name)

    return warn_once


def prepare(attention: PagedAttention, tp_group: Any, log: logging.Logger) -> None:
    """`tp_group` is the engine's coordinator of the ranks that run these layers together."""
    for pool in attention.pools.values():
        pool.read_lost_slots_as_zeros()
        pool.on_reading = _warner(log, _SLOW_FROM * pool.entries.device_capacity)
        if tp_group.world_size > 1:
            pool.agree_with_ranks(partial(_least_in_group, tp_group.cpu_group))


def outcome_of_step(attention: PagedAttention) -> Outcome:
    """Every rank must call it after each launch of a step. It waits only after a shortage."""
    worst = Outcome.FINE
    for pool in attention.pools.values():
        if not pool.take_shortage():
            continue
        outcome = Outcome.FINE
        if pool.take_lost_slots():
            outcome = Outcome.LOST_SLOTS
        elif 2 * pool.stats().entries_in_use > pool.capacity:
            outcome = Outcome.CROWDED
        worst = max(worst, Outcome(-pool.least_of_ranks(-outcome)))
    return worst


def caches_of(attention: PagedAttention) -> list[PackedKVCache]:
    """One for each layer."""
    caches = (layer.find_cache() for layer in attention.layers.values())
    return [cache for cache in caches if isinstance(cache, PackedKVCache)]


def lost_slots_of(cache: PackedKVCache, pages: int) -> list[int]:
    """In any head of the first pages, numbered as a slot mapping numbers them."""
    is_lost = kv_cache.is_lost(cache.slots[:pages]).any(dim=1)
    return is_lost.flatten().nonzero().flatten().tolist()


def union_over_ranks(items: set[Any], tp_group: Any) -> set[Any]:
    gathered = [items] * tp_group.world_size
    if tp_group.world_size > 1:
        dist.all_gather_object(gathered, items, tp_group.cpu_group)
    return set().union(*gathered)


def requests_to_fail(lengths: Mapping[Any, int]) -> list[Any]:
    """From the requests that have just lost slots, with their cached tokens.

    If one of them did so before and has got no further, they do not fit, and the longest fails.
    """
    is_stuck = False
    for request, length in lengths.items():
        furthest = getattr(request, _LOST_AT, 0)
        is_stuck |= length <= furthest
        setattr(request, _LOST_AT, max(length, furthest))
    return [max(lengths, key=lengths.__getitem__)] if is_stuck else []


@torch.inference_mode()
def empty_cache(attention: PagedAttention, pages: int | None = None) -> None:
    """Zeroing removes the marks of lost slots. An engine may have mapped only the first pages."""
    for cache in caches_of(attention):
        cache.slots[:pages].zero_()
    for pool in attention.pools.values():
        pool.reset()
