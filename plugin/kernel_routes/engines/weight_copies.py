"""A model's weights in a format of ours: finding them room, and keeping them fresh."""

import math
import time
from collections.abc import Iterable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from kernel_routes import envs, text
from kernel_routes.engines import released_weight
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.stale_copies import StaleCopies
from kernel_routes.engines.weight_copy import WeightCopy
from kernel_routes.errors import RouteError
from kernel_routes.formats import packed
from kernel_routes.formats.stored import StoredWeight, Survey

_DEFAULT_SHARE_OF_KV_ROOM = 1 / 3
Copy = TypeVar("Copy", bound=WeightCopy)


def memory_bound(kv_room: int, kv_floor: int) -> int:
    bound, kv_room = envs.MAX_EXTRA_MEMORY.get(), max(0, kv_room)
    if bound is None:
        return max(0, min(int(kv_room * _DEFAULT_SHARE_OF_KV_ROOM), kv_room - kv_floor))
    return int(kv_room * bound.share) if bound.share is not None else bound.nbytes or 0


class WeightCopies(Generic[Copy]):
    def __init__(
        self, route: str, loaded: LoadedModel, kind: type[StoredWeight], wanted: Iterable[Copy]
    ) -> None:
        started = time.perf_counter()
        self._route, self._log, self._is_dummy = route, loaded.log, loaded.has_dummy_weights
        self._bound = memory_bound(loaded.kv_room, loaded.kv_floor)
        self.not_made: dict[str, str] = {}  # Layer -> reason.
        wanted, room = list(wanted), self._bound - loaded.extra_bytes
        no_room = f"past the bound of {text.size(self._bound)} ({envs.MAX_EXTRA_MEMORY.name})"
        beside: dict[Copy, Survey] = {}
        for copy in wanted:
            found = self._survey(kind, copy)
            if found is None or self._replace(copy, found):
                continue
            if found.nbytes > room:
                self.not_made[copy.name] = no_room
            else:
                beside[copy] = found
                room -= found.nbytes
        self.made = [copy for copy in wanted if copy.name not in self.not_made]
        if not self.made and no_room in self.not_made.values():
            raise RouteError(
                f"There is no room for packed weights: every layer is {no_room}. "
                "Raise that, give the engine more memory, or shorten its context."
            )
        # Only the copies go in the engine's pool; it never gives back what temporaries took.
        with loaded.weights_pool():
            for copy, found in beside.items():
                copy.keep_beside(kind, found)
        for copy, found in beside.items():
            copy.write(found)
        loaded.extra_bytes += sum(found.nbytes for found in beside.values())
        self._stale = StaleCopies(self.made)
        self._seconds = time.perf_counter() - started

    def _survey(self, kind: type[StoredWeight], copy: Copy) -> Survey | None:
        weight = copy.module.weight.detach()
        found = kind.survey(weight)
        if self._is_dummy and kind is packed.PackedWeight:
            found = packed.with_room_for_unknown_values(found, weight.shape)
        # A lossy copy is made even if refused, so that an update gives a cold start's bits.
        if kind.is_lossless and (found.refusal or found.nbytes >= weight.nbytes):
            reason = found.refusal or "it would not shrink: too many values are escapes"
            self.not_made[copy.name] = str(reason)
            return None
        return found

    def _replace(self, copy: Copy, found: Survey) -> bool:
        if copy.why_keep is None and released_weight.is_aliased(copy.module.weight):
            copy.why_keep = "another tensor shares its storage"
        if copy.why_keep is not None:
            return False
        # Or the packed form would be carved out of a freed block, and keep all of it reserved.
        torch.cuda.empty_cache()
        copy.replace_original(found, self._log)
        torch.cuda.empty_cache()
        return True

    def _freed(self) -> list[Copy]:
        return [copy for copy in self.made if copy.values and not copy.values.is_restored]

    @property
    def nbytes(self) -> int:
        """What the model holds beyond its original weights: negative, if those were freed."""
        freed = sum(copy.module.weight.nbytes for copy in self._freed())
        return sum(buffer.nbytes for buffer in self.buffers()) - freed

    def buffers(self) -> list[Tensor]:
        return [copy.stored.data for copy in self.made if copy.stored]

    def read_unpacked(self) -> dict[str, str]:
        return {copy.name: copy.refusal for copy in self.made if copy.refusal}

    def kept(self) -> dict[str, str]:
        reasons = {copy.name: copy.why_keep for copy in self.made if copy.why_keep}
        restored = [copy for copy in self.made if copy.values and copy.values.is_restored]
        return reasons | {copy.name: "other code has used its weight directly" for copy in restored}

    def invalidate(self) -> None:
        for copy in self.made:
            copy.invalidate()
        self._stale.invalidate()

    def refresh(self) -> None:
        stale = self._stale.find()
        if not stale:
            return
        with torch.inference_mode(False), torch.no_grad():
            for copy in stale:
                copy.refresh()
        if refused := [copy for copy in stale if copy.refusal]:
            self._log.warning(
                "%s: %d updated weights are read unpacked, which is right but slower, until an "
                "update fits. The first is %s: %s.",
                self._route,
                len(refused),
                refused[0].name,
                refused[0].refusal,
            )

    def notes(self) -> tuple[str, ...]:
        if not self.made:
            return ()
        weights = sum(math.prod(copy.stored.shape) for copy in self.made if copy.stored)
        bits = 8 * sum(buffer.nbytes for buffer in self.buffers()) / weights
        note, freed = (
            f"{bits:.2f} bits a weight, packed in {self._seconds:.1f} s",
            len(self._freed()),
        )
        if freed:
            note += f"; {freed} originals were freed"
        if freed < len(self.made):
            note += f"; copies come out of the KV cache, and may take {text.size(self._bound)}"
        return (note,)
