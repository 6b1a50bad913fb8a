"""The packed KV cache's overflow pool, which grows into pinned host memory ahead of the writes.

Only the device knows how many entries a write took. The host assumes that every slot took one,
and corrects that from readings of the device's counters, for which it seldom has to wait.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from kernel_routes import envs
from kernel_routes.errors import KernelRoutesError
from kernel_routes.formats import kv_reclaim
from kernel_routes.formats.kv_cache import check_head_size
from kernel_routes.formats.kv_entries import Entries, Field, entry_bytes
from kernel_routes.host_memory import usable_memory
from kernel_routes.text import size
from kernel_routes.tiles import ceil_div

_MAX_PREALLOCATED_BYTES = 768 << 20  # For all of a process's pools.
_STEPS_AHEAD = 2.25  # Two in flight, and a little for the age of the last reading.
_MAX_SEGMENT_SHIFT = 18
_MIN_SEGMENT_SHIFT = 4
_MIN_SEGMENTS = 16  # Under a small bound, segments shrink so that it is nearly all usable.
_READINGS_PER_CAPACITY = 16
_GROWTH_DIVISOR = 8  # Growth adds that fraction of what is in use, so that it stays rare.

_POOLS: "weakref.WeakSet[OverflowPool]" = weakref.WeakSet()


class OverflowPoolFullError(KernelRoutesError):
    """Some slots needed an entry of the overflow pool and found none."""


class PoolStats(NamedTuple):
    entries_in_use: int
    capacity: int
    host_bytes: int
    lost_slots: int  # Since the pool was made.


class _Reading(NamedTuple):
    """A copy of the device's counters, which is valid once `copied` has happened."""

    counters: Tensor
    copied: torch.cuda.Event | None
    reserved: int | None  # The slots whose writes were in the stream ahead of it, if that is known.
    capacity: int


def _host_bytes_of_all_pools() -> int:
    return sum(pool.entries.host_bytes for pool in _POOLS)


def _host_bound() -> int:
    """What the pools of this process may hold, if the machine has that much free."""
    bound = envs.MAX_KV_HOST_MEMORY.get() or envs.MemoryBound(share=1)
    if bound.nbytes is not None:
        return bound.nbytes
    assert bound.share is not None
    return int(bound.share * usable_memory().total)


def _segment_shift(head_size: int) -> int:
    entries = _host_bound() // (_MIN_SEGMENTS * entry_bytes(head_size))
    return min(max(entries.bit_length() - 1, _MIN_SEGMENT_SHIFT), _MAX_SEGMENT_SHIFT)


class OverflowPool:
    """Holds the patches of slots that have too many escapes. All layers can share one pool.

    `capacity` entries are on the device. `reserve` adds more in host memory when they are needed.
    """

    def __init__(self, head_size: int, capacity: int, device: torch.device | str) -> None:
        check_head_size(head_size)
        if capacity < 0:
            raise ValueError(f"A pool's capacity cannot be negative, as {capacity} is.")
        self.head_size = head_size
        self.entries = Entries(head_size, capacity, _segment_shift(head_size), device)
        self.state = self.entries.state
        self.least_of_ranks: Callable[[int], int] = lambda count: count
        self.on_reading: Callable[[PoolStats], None] = lambda stats: None
        self.shortages = 0  # The calls of `reserve` that could not promise an entry to every slot.

        self._shortages_taken = 0
        self._storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._preallocated_segments = 0
        # These count slots from the pool's creation on.
        self._reserved = 0
        self._covered = capacity  # Writes up to here cannot find this rank's pool full.
        self._allowance = 0  # The same for every rank's, as they last agreed.
        self._next_reading = 0

        self._readings: deque[_Reading] = deque()
        self._stats = PoolStats(0, capacity, 0, 0)
        self._lost_before_reset = 0
        self._lost_slots_taken = 0
        _POOLS.add(self)

    @property
    def capacity(self) -> int:
        return self.entries.capacity

    def track(self, slots: Tensor) -> None:
        """Lets `reclaim` read this cache for as long as its storage lives."""
        self._storages.add(slots.untyped_storage())

    def agree_with_ranks(self, least_of_ranks: Callable[[int], int]) -> None:
        """Ranks that reserve alike then see a shortage in the same call.

        `least_of_ranks` is a collective. It is called only once the free entries that the ranks
        last agreed on have all been reserved.
        """
        self.least_of_ranks = least_of_ranks
        self._allowance = self._reserved

    def read_lost_slots_as_zeros(self) -> None:
        """For a server, which finds lost slots by their headers. NaNs could stop its sampler."""
        self.entries.lost_byte = 0
        self.state[Field.LOST_WORD].zero_()

    def preallocate(self, step_slots: int) -> None:
        """Pins enough at start-up that steps of this size need not wait for a reading."""
        room = _MAX_PREALLOCATED_BYTES - _host_bytes_of_all_pools()
        wanted = int(_STEPS_AHEAD * step_slots) - self.capacity
        if self.state.is_cuda:  # Nothing is in flight on the CPU.
            self._add_segments(min(self._segments_for(wanted), room // self.entries.segment_bytes))
        self._preallocated_segments = self.entries.segments
        self.reclaim()
        self._read_now()

    def reserve(self, slots: int) -> None:
        """Makes sure of an entry for each slot that the next launch or graph replay will write.

        The writes of every earlier call must be in the current stream already, or ordered before
        it. If host memory has run out, `shortages` rises, and those writes may lose slots.
        """
        if self.state.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("Reserve overflow entries before each replay, not during capture.")
        if self._reserved >= self._next_reading:
            self._start_reading(self._reserved)
            self._next_reading = self._reserved + self.capacity // _READINGS_PER_CAPACITY
        needed = self._reserved + slots
        if needed > self._allowance:
            self._cover(needed)
            # No more than a reset keeps, so that one rank can reset without the others.
            kept = self.entries.capacity_with(self._preallocated_segments)
            self._allowance = needed + self.least_of_ranks(min(self._covered - needed, kept))
            if needed > self._allowance:
                self.shortages += 1
        self._reserved = needed

    def refresh_stats(self) -> None:
        """Starts a reading, on any stream, that a later call of `stats` will show."""
        self._start_reading(reserved=None)

    def stats(self) -> PoolStats:
        """As of the last reading that has arrived. It does not wait."""
        self._collect_readings()
        return self._stats

    def current_stats(self) -> PoolStats:
        """This waits for the device, as `take_lost_slots`, `check` and `reset` do."""
        self._read_now()
        return self._stats

    def take_shortage(self) -> bool:
        """Whether there has been one since the last call. No slot is lost without one."""
        is_new = self.shortages > self._shortages_taken
        self._shortages_taken = self.shortages
        return is_new

    def take_lost_slots(self) -> int:
        """How many were lost since the last call, or the last reset."""
        if self.state.is_cuda:  # The writes may be on another stream.
            torch.cuda.synchronize(self.state.device)
        lost = self.current_stats().lost_slots - self._lost_slots_taken
        self._lost_slots_taken += lost
        return lost

    def check(self) -> None:
        """Raises if a slot was lost since the last check."""
        if lost := self.take_lost_slots():
            stats = self._stats
            raise OverflowPoolFullError(
                f"The KV cache's overflow pool ran out of its {stats.capacity:,} entries, with "
                f"{size(stats.host_bytes)} of host memory, so {lost:,} slots were lost. Call "
                f"`reserve` before each write, free host memory, or raise "
                f"{envs.MAX_KV_HOST_MEMORY.name}."
            )

    def reclaim(self) -> None:
        """Frees the entries of slots that something other than the cache's ops overwrote."""
        storages = [storage for storage in self._storages if storage.nbytes()]
        kv_reclaim.reclaim(self.entries, storages)

    def reset(self) -> None:
        """Frees every entry, and the host memory that overflow took.

        It is for when no cache that uses the pool is worth keeping. It must follow the unmapping
        of any part of a cache whose tensor lives on, since `reclaim` would read there.
        """
        if self.state.is_cuda:
            torch.cuda.synchronize(self.state.device)
        self._lost_before_reset = self.stats().lost_slots
        self._lost_slots_taken = self._lost_before_reset
        self.entries.clear(self._preallocated_segments)
        self.reclaim()
        self._read_now()

    def _cover(self, needed: int) -> None:
        """Takes the cheapest steps that bring `_covered` up to that, if any can."""
        self._collect_readings()
        while self._readings and self._covered < needed:
            self._finish_oldest_reading()
        if self._covered < needed:
            self._read_now()
        if self._covered < needed:
            self.reclaim()
            self._read_now()
        if self._covered >= needed:
            return
        spare = self._stats.entries_in_use // _GROWTH_DIVISOR
        if self._add_segments(self._segments_for(needed - self._covered + spare)):
            self.reclaim()
            self._read_now()

    def _segments_for(self, entries: int) -> int:
        return ceil_div(entries, 1 << self.entries.segment_shift)

    def _add_segments(self, count: int) -> int:
        """Returns how many there was memory for."""
        for added in range(count):
            # Asked anew for each, since the other ranks may be growing too.
            room = min(_host_bound() - _host_bytes_of_all_pools(), usable_memory().available)
            if room < self.entries.segment_bytes or not self.entries.add_segment():
                return added
        return count

    def _start_reading(self, reserved: int | None) -> None:
        self._collect_readings()
        counters = self.state[: Field.LOST_SLOTS + 1].to("cpu", non_blocking=True, copy=True)
        copied = None
        if self.state.is_cuda:
            copied = torch.cuda.current_stream(self.state.device).record_event()
        self._readings.append(_Reading(counters, copied, reserved, self.capacity))

    def _read_now(self) -> None:
        self._start_reading(self._reserved)
        while self._readings:
            self._finish_oldest_reading()

    def _collect_readings(self) -> None:
        while self._readings:
            copied = self._readings[0].copied
            if copied is not None and not copied.query():
                return
            self._finish_oldest_reading()

    def _finish_oldest_reading(self) -> None:
        reading = self._readings.popleft()
        if reading.copied is not None:
            reading.copied.synchronize()
        device_free, host_free, host_released, lost_slots = reading.counters.tolist()
        if reading.reserved is not None:
            self._covered = reading.reserved + device_free + host_free
        self._stats = PoolStats(
            entries_in_use=reading.capacity - device_free - host_free - host_released,
            capacity=reading.capacity,
            host_bytes=self.entries.host_bytes,
            lost_slots=self._lost_before_reset + lost_slots,
        )
        self.on_reading(self._stats)
