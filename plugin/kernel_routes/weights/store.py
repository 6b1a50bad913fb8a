"""A model's weights in our formats, by module and parameter: finding them room, and freshness."""

import contextlib
import functools
import gc
import logging
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes import envs, text
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import StoredWeight, Survey
from kernel_routes.kernels.pack import survey
from kernel_routes.weights import released, round_trip, rows, values
from kernel_routes.weights.activity import NOW
from kernel_routes.weights.entry import Entry

_DEFAULT_SHARE_OF_KV_ROOM = 1 / 3
_stores: "weakref.WeakSet[WeightStore]" = weakref.WeakSet()


def memory_bound(kv_room: int, kv_floor: int) -> int:
    bound, kv_room = envs.MAX_EXTRA_MEMORY.get(), max(0, kv_room)
    if bound is None:
        return max(0, min(int(kv_room * _DEFAULT_SHARE_OF_KV_ROOM), kv_room - kv_floor))
    return int(kv_room * bound.share) if bound.share is not None else bound.nbytes or 0


@dataclass
class Holding:
    """What the store made of one route's request."""

    bound: int
    made: list[Entry] = field(default_factory=list)
    not_made: dict[str, str] = field(default_factory=dict)  # Layer -> reason.

    def served(self) -> list[Entry]:
        return [entry for entry in self.made if entry.stored]

    def declined(self) -> dict[str, str]:
        given_back = [entry.name for entry in self.made if not entry.stored]
        return self.not_made | dict.fromkeys(given_back, "the model reads its weight itself")

    def _stored(self) -> list[StoredWeight]:
        return [entry.stored for entry in self.made if entry.stored]

    def _freed(self) -> list[Entry]:
        return [entry for entry in self.made if entry.values and not entry.values.is_restored]

    def _stored_bytes(self) -> int:
        return sum(stored.nbytes + stored.extra_nbytes for stored in self._stored())

    @property
    def nbytes(self) -> int:
        """What the model holds beyond its original weights: negative, if those were freed."""
        return self._stored_bytes() - sum(entry.weight.nbytes for entry in self._freed())

    def read_unpacked(self) -> dict[str, str]:
        return {entry.name: entry.refusal for entry in self.made if entry.refusal}

    def kept(self) -> dict[str, str]:
        kept = [entry for entry in self.served() if not entry.values or entry.values.is_restored]
        return {e.name: e.why_keep or "other code has used its weight directly" for e in kept}

    def notes(self) -> tuple[str, ...]:
        if not (held := self._stored()):
            return ()
        bits = 8 * self._stored_bytes() / sum(math.prod(each.shape) for each in held)
        note = f"{bits:.2f} bits a weight"
        if freed := len(self._freed()):
            note += f"; {freed} originals were freed"
        if freed < len(held):
            note += f"; copies come out of the KV cache, and may take {text.size(self.bound)}"
        return (note,)


@dataclass(eq=False)
class WeightStore:
    log: logging.Logger
    bound: int  # On the bytes of copies beside their originals, which are allocated in `pool`.
    pool: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    can_sleep: bool = False

    def __post_init__(self) -> None:
        self._entries: dict[tuple[nn.Module, str], Entry] = {}
        self._room, self._sorted_at = self.bound, -1
        _stores.add(self)

    def find(self, module: nn.Module, parameter: str = "weight") -> Entry | None:
        return self._entries.get((module, parameter))

    def hold(self, kind: type[StoredWeight], wanted: Iterable[Entry]) -> Holding:
        """Stores these weights in that format, as far as their values and the memory allow."""
        holding, wanted = Holding(self.bound), list(wanted)
        no_room = f"past the bound of {text.size(self.bound)} ({envs.MAX_EXTRA_MEMORY.name})"
        beside: dict[Entry, Survey] = {}
        values.settle_all()
        if any((early := released.values_of(entry.weight)) and early.views for entry in wanted):
            gc.collect()  # A loader's leftovers are no aliases.
        for entry in wanted:
            if self._take_over(entry):
                continue
            found = survey(kind, entry.weight.detach())
            # A lossy copy is made even if refused, so that an update gives a cold start's bits.
            if found.refusal and kind.is_lossless:
                holding.not_made[entry.name] = str(found.refusal)
            elif self._replace(kind, entry, found):
                continue
            elif entry.path in NOW.mispacked:
                holding.not_made[entry.name] = round_trip.FAILURE
            elif found.nbytes >= entry.weight.nbytes and kind.is_lossless:
                is_padded = kind.least_nbytes(*entry.weight.shape) >= entry.weight.nbytes
                cause = "it is padded to tiles" if is_padded else "too many values are escapes"
                holding.not_made[entry.name] = f"it would not shrink: {cause}"
            elif found.nbytes > self._room:
                holding.not_made[entry.name] = no_room
            else:
                beside[entry], self._room = found, self._room - found.nbytes
        holding.made = [entry for entry in wanted if entry.name not in holding.not_made]
        if not holding.made and no_room in holding.not_made.values():
            raise RouteError(
                f"There is no room for packed weights: every layer is {no_room}. "
                "Raise that, give the engine more memory, or shorten its context."
            )
        # Only the copies go in the engine's pool; it never gives back what temporaries took.
        with self.pool():
            for entry, found in beside.items():
                entry.keep_beside(kind, found)
        for entry, found in beside.items():
            entry.write(found)
        self._entries |= {(entry.module, entry.parameter): entry for entry in holding.made}
        self._sorted_at = -1
        return holding

    def _take_over(self, entry: Entry) -> bool:
        """A weight that is freed already. If it must stay ordinary, it gets its storage back."""
        early = released.values_of(entry.weight)
        if early is None:
            return False
        if entry.why_keep is not None or early.is_restored or early.views:
            released.restore(entry.weight)
            return False
        early.settle()
        entry.values, entry.stored, early.is_pinned = early, early.packed, self.can_sleep
        early.on_restore = functools.partial(self._make_room_for_original, weakref.proxy(entry))
        return True

    def _replace(self, kind: type[StoredWeight], entry: Entry, found: Survey) -> bool:
        """Whatever the values, so that an update always gives a cold start's bits."""
        if entry.why_keep is None and self.can_sleep:
            entry.why_keep = "it was loaded unpacked into sleep mode's pool, which keeps the memory"
        if entry.why_keep is None and released.is_aliased(entry.weight):
            entry.why_keep = "another tensor shares its storage"
        if entry.why_keep is not None:
            return False
        # Or the packed form would be carved out of a freed block, and keep all of it reserved.
        torch.cuda.empty_cache()
        entry.replace_original(kind, found)
        torch.cuda.empty_cache()
        return self._take_over(entry)

    def _make_room_for_original(self, entry: Entry) -> None:
        """For a model that reads a freed weight as it runs. It then goes back to the engine."""
        assert entry.values is not None
        assert entry.stored is not None
        if not entry.values.is_pinned:
            entry.stored = None
        elif (nbytes := entry.stored.nbytes) <= self._room:
            self._room -= nbytes
        else:
            raise entry.values.refusal(
                f"storage for the model, within {envs.MAX_EXTRA_MEMORY.name}"
            )
        self.log.warning("The model reads %s itself, so it gets it back.", entry.path)

    def _all_values(self) -> list[values.Values]:
        return [entry.values for entry in self._entries.values() if entry.values and entry.stored]

    def copies(self) -> list[Tensor]:
        """The buffers that lie beside an original."""
        return [e.stored.data for e in self._entries.values() if e.stored and not e.values]

    def notice_wipes(self) -> None:
        for each in self._all_values():
            each.notice_wipe()
        self.invalidate()

    def has_lost_writes(self) -> bool:
        return any(each.lost_rows for each in self._all_values())

    def lose_all(self) -> int:
        """Says how many freed weights must now be written again."""
        for each in (freed := self._all_values()):
            each.lost_rows = rows.every_row(each.shape)
        return len(freed)

    def invalidate(self) -> None:
        for entry in self._entries.values():
            entry.invalidate()
        self._sorted_at = -1

    def _stale(self) -> list[Entry]:
        """This runs before every step, on cold caches, so it touches as few objects as it can."""
        if self._sorted_at != NOW.changes or self._has_new_parameter():
            self._sorted_at, entries = NOW.changes, self._entries.values()
            if self.has_lost_writes() and not NOW.is_gated and not NOW.updates:
                self._sorted_at = -1
                raise RouteError("A write to a weight ran out of memory, so it must be repeated.")
            self._to_ask = [e for e in entries if not e.is_only_packed() or e.is_stale()]
            others = set(entries).difference(self._to_ask)
            self._tables = [entry.module._parameters for entry in others]
            self._names = [entry.parameter for entry in others]
            self._weights = [entry.weight for entry in others]
        return [entry for entry in self._to_ask if entry.is_stale()]

    def _has_new_parameter(self) -> bool:
        return any(map(operator.is_not, map(dict.get, self._tables, self._names), self._weights))

    def refresh(self) -> None:
        if not (stale := self._stale()):
            return
        self._sorted_at = -1  # Once they are refreshed, they need not be asked.
        with torch.inference_mode(False), torch.no_grad():
            for entry in stale:
                entry.refresh()
        if refused := [entry for entry in stale if entry.refusal]:
            self.log.warning(
                "%d updated weights are read unpacked, which is right but slower, until an "
                "update fits. The first is %s: %s.",
                len(refused),
                refused[0].name,
                refused[0].refusal,
            )


def all_stores() -> list[WeightStore]:
    return list(_stores)
