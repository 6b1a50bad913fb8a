"""A model's weights in our formats, by module and parameter: finding them room, and freshness."""

import contextlib
import logging
import math
import operator
import time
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
from kernel_routes.weights import released, values
from kernel_routes.weights.entry import Entry

_DEFAULT_SHARE_OF_KV_ROOM = 1 / 3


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
    seconds: float = 0

    def _stored(self) -> list[StoredWeight]:
        return [entry.stored for entry in self.made if entry.stored]

    def _freed(self) -> list[Entry]:
        return [entry for entry in self.made if entry.values and not entry.values.is_restored]

    @property
    def nbytes(self) -> int:
        """What the model holds beyond its original weights: negative, if those were freed."""
        freed = sum(entry.weight.nbytes for entry in self._freed())
        return sum(stored.nbytes for stored in self._stored()) - freed

    def read_unpacked(self) -> dict[str, str]:
        return {entry.name: entry.refusal for entry in self.made if entry.refusal}

    def kept(self) -> dict[str, str]:
        kept = [entry for entry in self.made if not entry.values or entry.values.is_restored]
        return {e.name: e.why_keep or "other code has used its weight directly" for e in kept}

    def notes(self) -> tuple[str, ...]:
        if not (held := self._stored()):
            return ()
        bits = 8 * sum(each.nbytes for each in held) / sum(math.prod(each.shape) for each in held)
        note = f"{bits:.2f} bits a weight, packed in {self.seconds:.1f} s"
        if freed := len(self._freed()):
            note += f"; {freed} originals were freed"
        if freed < len(self.made):
            note += f"; copies come out of the KV cache, and may take {text.size(self.bound)}"
        return (note,)


@dataclass(eq=False)
class WeightStore:
    log: logging.Logger
    bound: int  # On the bytes of copies beside their originals, which are allocated in `pool`.
    pool: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    has_dummy_weights: bool = False

    def __post_init__(self) -> None:
        self._entries: dict[tuple[nn.Module, str], Entry] = {}
        self._room, self._sorted_at = self.bound, -1

    def find(self, module: nn.Module, parameter: str = "weight") -> Entry | None:
        return self._entries.get((module, parameter))

    def hold(self, kind: type[StoredWeight], wanted: Iterable[Entry]) -> Holding:
        """Stores these weights in that format, as far as their values and the memory allow."""
        started, holding, wanted = time.perf_counter(), Holding(self.bound), list(wanted)
        no_room = f"past the bound of {text.size(self.bound)} ({envs.MAX_EXTRA_MEMORY.name})"
        beside: dict[Entry, Survey] = {}
        for entry in wanted:
            found = survey(kind, entry.weight.detach())
            # A lossy copy is made even if refused, so that an update gives a cold start's bits.
            if kind.is_lossless and (found.refusal or found.nbytes >= entry.weight.nbytes):
                reason = found.refusal or "it would not shrink: too many values are escapes"
                holding.not_made[entry.name] = str(reason)
            elif self._replace(kind, entry, found):
                continue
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
        self._sorted_at, holding.seconds = -1, time.perf_counter() - started
        return holding

    def _replace(self, kind: type[StoredWeight], entry: Entry, found: Survey) -> bool:
        if entry.why_keep is None and released.is_aliased(entry.weight):
            entry.why_keep = "another tensor shares its storage"
        if entry.why_keep is not None:
            return False
        # Or the packed form would be carved out of a freed block, and keep all of it reserved.
        torch.cuda.empty_cache()
        entry.replace_original(kind, found, self.log)
        torch.cuda.empty_cache()
        return True

    def buffers(self) -> list[Tensor]:
        return [entry.stored.data for entry in self._entries.values() if entry.stored]

    def invalidate(self) -> None:
        for entry in self._entries.values():
            entry.invalidate()
        self._sorted_at = -1

    def _stale(self) -> list[Entry]:
        """This runs before every step, on cold caches, so it touches as few objects as it can."""
        if self._sorted_at != values.unpacked_copies_made() or self._has_new_parameter():
            self._sorted_at, entries = values.unpacked_copies_made(), self._entries.values()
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
