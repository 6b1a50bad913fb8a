"""A model's weights in our formats, by module and parameter: finding them room, and freshness."""

import contextlib
import gc
import logging
import math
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
from kernel_routes.kernels.formats.pack import survey
from kernel_routes.weights import freed_tensor, round_trip, rows, values
from kernel_routes.weights.activity import NOW
from kernel_routes.weights.entry import CopiedEntry, FreedEntry, Mode, free

HeldEntry = CopiedEntry | FreedEntry
_DEFAULT_SHARE_OF_KV_ROOM = 1 / 3
_stores: "weakref.WeakSet[WeightStore]" = weakref.WeakSet()


def memory_bound(kv_room: int, kv_floor: int) -> int:
    bound = envs.MAX_EXTRA_MEMORY.get()
    kv_room = max(0, kv_room)
    if bound is None:
        return max(0, min(int(kv_room * _DEFAULT_SHARE_OF_KV_ROOM), kv_room - kv_floor))
    return int(kv_room * bound.share) if bound.share is not None else bound.nbytes or 0


def _is_freed(entry: HeldEntry) -> bool:
    return isinstance(entry, FreedEntry) and entry.mode is Mode.FREED


@dataclass
class Holding:
    """What the store made of one route's request."""

    bound: int
    made: list[HeldEntry] = field(default_factory=list)
    not_made: dict[str, str] = field(default_factory=dict)  # Layer -> reason.

    def served(self) -> list[HeldEntry]:
        return [entry for entry in self.made if entry.stored]

    def declined(self) -> dict[str, str]:
        given_back = [entry.name for entry in self.made if not entry.stored]
        return self.not_made | dict.fromkeys(given_back, "the model reads its weight itself")

    def _stored(self) -> list[StoredWeight]:
        return [entry.stored for entry in self.made if entry.stored]

    def freed(self) -> list[HeldEntry]:
        return [entry for entry in self.made if _is_freed(entry)]

    def _stored_bytes(self) -> int:
        return sum(stored.nbytes + stored.extra_nbytes for stored in self._stored())

    @property
    def nbytes(self) -> int:
        """What the model holds beyond its unpacked weights: negative, if those were freed."""
        return self._stored_bytes() - sum(entry.weight.nbytes for entry in self.freed())

    def read_unpacked(self) -> dict[str, str]:
        copies = [entry for entry in self.made if isinstance(entry, CopiedEntry)]
        return {entry.name: entry.refusal for entry in copies if entry.refusal}

    def kept(self) -> dict[str, str]:
        asked = f"{envs.KEEP_ORIGINAL.name} is set"
        return {
            entry.name: asked if isinstance(entry, CopiedEntry) else "other code uses its storage"
            for entry in self.served()
            if not _is_freed(entry)
        }

    def notes(self) -> tuple[str, ...]:
        held = self._stored()
        if not held:
            return ()
        bits = 8 * self._stored_bytes() / sum(math.prod(stored.shape) for stored in held)
        note = f"{bits:.2f} bits a weight"
        if freed := len(self.freed()):
            note += f"; {freed} unpacked weights were freed"
        if freed < len(held):
            note += f"; copies come out of the KV cache, and may take {text.size(self.bound)}"
        return (note,)


@dataclass
class _Budget:
    """For weights that are held twice."""

    room: int
    log: logging.Logger

    def make_room_for_unpacked(self, entry: FreedEntry) -> None:
        """For a model that reads a freed weight as it runs."""
        assert entry.values is not None
        assert entry.stored is not None
        if entry.is_captured:
            if entry.stored.nbytes > self.room:
                within = envs.MAX_EXTRA_MEMORY.name
                raise entry.values.refusal(f"storage for the model, within {within}")
            self.room -= entry.stored.nbytes
        self.log.warning("The model reads %s directly, so that weight is unpacked.", entry.path)


@dataclass(eq=False)
class WeightStore:
    log: logging.Logger
    bound: int  # On the bytes of copies beside unpacked weights, which go in `pool`.
    pool: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    can_sleep: bool = False

    def __post_init__(self) -> None:
        self._entries: dict[tuple[nn.Module, str], HeldEntry] = {}
        self._budget = _Budget(self.bound, self.log)
        self._quiet: _QuietEntries | None = None
        self._has_warned_of_mirrors = False
        _stores.add(self)

    def find(self, module: nn.Module, parameter: str = "weight") -> HeldEntry | None:
        return self._entries.get((module, parameter))

    def hold(self, kind: type[StoredWeight], wanted: Iterable[HeldEntry]) -> Holding:
        """Stores these weights in that format, as far as their values and the memory allow."""
        wanted = list(wanted)
        values.flush_all()
        if any(map(_has_views, wanted)):
            gc.collect()  # A loader's leftovers are no aliases.
        not_made = self._copy(kind, [e for e in wanted if isinstance(e, CopiedEntry)])
        for entry in wanted:
            if isinstance(entry, FreedEntry) and (reason := self._free(kind, entry)):
                not_made[entry.name] = reason
        made = [entry for entry in wanted if entry.name not in not_made]
        self._entries |= {(entry.module, entry.parameter): entry for entry in made}
        self._quiet = None
        return Holding(self.bound, made, not_made)

    def _copy(self, kind: type[StoredWeight], wanted: list[CopiedEntry]) -> dict[str, str]:
        """Returns the layers that got no copy, with the reasons."""
        no_room = f"past the bound of {text.size(self.bound)} ({envs.MAX_EXTRA_MEMORY.name})"
        surveys: dict[CopiedEntry, Survey] = {}
        not_made = {}
        for entry in wanted:
            if freed_tensor.values_of(entry.weight):
                freed_tensor.restore(entry.weight)
            found = survey(kind, entry.weight.detach())
            # A lossy copy is made even if refused, so that an update gives a cold start's bits.
            if kind.is_lossless and (reason := _why_not_smaller(kind, entry.weight, found)):
                not_made[entry.name] = reason
            elif found.nbytes > self._budget.room:
                not_made[entry.name] = no_room
            else:
                surveys[entry] = found
                self._budget.room -= found.nbytes
        if not surveys and no_room in not_made.values():
            raise RouteError(
                f"There is no room for packed weights: every layer is {no_room}. "
                "Raise that, give the engine more memory, or shorten its context."
            )
        # Only the copies go in the engine's pool; it never gives back what temporaries took.
        with self.pool():
            for entry, found in surveys.items():
                entry.allocate(kind, found)
        for entry, found in surveys.items():
            entry.write(found)
        return not_made

    def why_not_freed(self, weight: Tensor) -> str | None:
        """A weight that cannot stay freed gets its storage back here."""
        loaded = freed_tensor.values_of(weight)
        if loaded is not None:
            loaded.flush()
            if loaded.buffer is not None and not loaded.views:
                return None
            freed_tensor.restore(weight)
        if freed_tensor.keeps_address(weight):
            return "other code has taken its address"
        if self.can_sleep:
            return "it was loaded unpacked into sleep mode's pool, which keeps the memory"
        return "another tensor shares its storage" if freed_tensor.is_aliased(weight) else None

    def _free(self, kind: type[StoredWeight], entry: FreedEntry) -> str | None:
        """Whatever the values, so that an update always gives a cold start's bits."""
        if reason := self.why_not_freed(entry.weight):
            return reason
        if freed_tensor.values_of(entry.weight) is None:
            found = survey(kind, entry.weight.detach())
            if found.refusal:
                return str(found.refusal)
            if not free(kind, entry.path, entry.weight, found):
                return round_trip.FAILURE
        entry.take_over(self._budget.make_room_for_unpacked)
        return None

    def _freed_values(self) -> list[values.Values]:
        entries = [entry for entry in self._entries.values() if isinstance(entry, FreedEntry)]
        return [entry.values for entry in entries if entry.values is not None]

    def _copied(self) -> list[CopiedEntry]:
        return [entry for entry in self._entries.values() if isinstance(entry, CopiedEntry)]

    def copies(self) -> list[Tensor]:
        """The buffers that lie beside an unpacked weight."""
        return [entry.stored.data for entry in self._copied() if entry.stored]

    def notice_wipes(self) -> None:
        for freed in self._freed_values():
            freed.notice_wipe()
        self.invalidate()

    def has_lost_writes(self) -> bool:
        return any(freed.rows.lost for freed in self._freed_values())

    def lose_all(self) -> int:
        """Says how many freed weights must now be written again."""
        all_freed = self._freed_values()
        for freed in all_freed:
            freed.rows.lost = rows.every_row(freed.shape)
        return len(all_freed)

    def invalidate(self) -> None:
        for entry in self._copied():
            entry.invalidate()
        self._quiet = None

    def _stale(self) -> list[HeldEntry]:
        if self._quiet is None or not self._quiet.is_unchanged():
            self._quiet = None
            if self.has_lost_writes() and not NOW.is_gated and not NOW.updates:
                raise RouteError("A write to a weight ran out of memory, so it must be repeated.")
            self._quiet = _QuietEntries(self._entries.values())
        return [entry for entry in self._quiet.others if entry.is_stale()]

    def refresh(self) -> None:
        stale = self._stale()
        if not stale:
            return
        self._quiet = None
        with torch.inference_mode(False), torch.no_grad():
            for entry in stale:
                entry.refresh()
        self._warn_of_slow_layers(stale)

    def _warn_of_slow_layers(self, refreshed: list[HeldEntry]) -> None:
        if refused := [e for e in refreshed if isinstance(e, CopiedEntry) and e.refusal]:
            self.log.warning(
                "%d updated weights are read unpacked, which is right but slower, until an "
                "update fits. The first is %s: %s.",
                len(refused),
                refused[0].name,
                refused[0].refusal,
            )
        mirrored = [e for e in refreshed if isinstance(e, FreedEntry) and e.mode is Mode.MIRRORED]
        if mirrored and not self._has_warned_of_mirrors:
            self._has_warned_of_mirrors = True
            self.log.warning(
                "%d weights share their storage with other code, so they are held twice and "
                "compared before each step, which is slow. The first is %s. Drop the other "
                "references, or update with copy_.",
                len(mirrored),
                mirrored[0].path,
            )


class _QuietEntries:
    """The freed weights that are up to date, in a form that is quick to check before each step."""

    def __init__(self, entries: Iterable[HeldEntry]) -> None:
        self.others: list[HeldEntry] = []
        self._changes = NOW.changes
        self._parameters: list[tuple[dict[str, Any], str, dict[str, Any]]] = []
        for entry in entries:
            if isinstance(entry, CopiedEntry) or entry.is_stale():
                self.others.append(entry)
            elif entry.mode is Mode.FREED:
                for module in (entry.module, *entry.tied):
                    self._parameters.append((vars(module), entry.parameter, vars(entry.weight)))

    def is_unchanged(self) -> bool:
        if self._changes != NOW.changes:
            return False
        # A new parameter has other attributes, and so has one that `swap_tensors` refilled.
        for module, name, attributes in self._parameters:
            if getattr(module["_parameters"].get(name), "__dict__", None) is not attributes:
                return False
        return True


def _has_views(entry: HeldEntry) -> bool:
    loaded = freed_tensor.values_of(entry.weight)
    return loaded is not None and bool(loaded.views)


def _why_not_smaller(kind: type[StoredWeight], weight: Tensor, found: Survey) -> str | None:
    if found.refusal:
        return str(found.refusal)
    if found.nbytes < weight.nbytes:
        return None
    if kind.least_nbytes(*weight.shape) >= weight.nbytes:
        return "it would not shrink: it is padded to tiles"
    return "it would not shrink: too many values are escapes"


def all_stores() -> list[WeightStore]:
    return list(_stores)
