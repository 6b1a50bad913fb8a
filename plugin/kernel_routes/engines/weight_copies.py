"""Copies of a model's weights in a format of ours: finding them room, and keeping them fresh."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from kernel_routes import envs, text
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.write_watch import WriteWatch
from kernel_routes.errors import RouteError
from kernel_routes.formats import stored
from kernel_routes.formats.stored import StoredWeight, Survey

_DEFAULT_SHARE_OF_KV_ROOM = 1 / 3
UNWATCHABLE = "it was made in inference mode, where writes cannot be noticed"


def memory_bound(kv_room: int, kv_floor: int) -> int:
    bound, kv_room = envs.MAX_EXTRA_MEMORY.get(), max(0, kv_room)
    if bound is None:
        return max(0, min(int(kv_room * _DEFAULT_SHARE_OF_KV_ROOM), kv_room - kv_floor))
    return int(kv_room * bound.share) if bound.share is not None else bound.nbytes or 0


class WeightCopy:
    """One layer's weight, and the copy that follows it."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        self.stored: StoredWeight | None = None  # Stays None if the values or the memory say no.
        self.refusal: str | None = None  # Why the kernel reads the original at present.
        self.invalid = False
        self._watch = WriteWatch(module)

    @property
    def weight(self) -> Tensor:
        return self._watch.weight

    def is_stale(self) -> bool:
        return self.invalid or self._watch.changed()

    def write(self, found: Survey) -> None:
        assert self.stored is not None
        refusal = stored.write(self.stored, self.weight, found)
        self.refusal, self.invalid = None if refusal is None else str(refusal), False

    def refresh(self) -> None:
        """Repacks in place, because captured graphs hold the copy's address."""
        old, new = self.weight, self.module.weight
        if self.stored is None or new.is_meta:  # Meta: a layer-by-layer reload is under way.
            return
        if (new.shape, new.stride(), new.dtype) != (old.shape, old.stride(), old.dtype):
            raise RouteError(
                f"An update changed the shape, strides or dtype of {self.name}.weight, which "
                "its packed copy cannot follow. Restart the server on the new weights."
            )
        if new.is_inference():
            raise RouteError(
                f"An update replaced {self.name}.weight, and {UNWATCHABLE}. "
                "Copy the new values into the weight instead."
            )
        self.invalid = True
        self._watch = WriteWatch(self.module)
        self.stored = dataclasses.replace(self.stored, original=self.weight)
        self.write(self.stored.survey(self.weight))


Copy = TypeVar("Copy", bound=WeightCopy)


class WeightCopies(Generic[Copy]):
    def __init__(
        self, route: str, loaded: LoadedModel, kind: type[StoredWeight], wanted: Iterable[Copy]
    ) -> None:
        started = time.perf_counter()
        self._route, self._log = route, loaded.log
        self._bound = memory_bound(loaded.kv_room, loaded.kv_floor)
        self.not_made: dict[str, str] = {}  # Layer -> reason.
        surveys = self._plan(kind, wanted, self._bound - loaded.extra_bytes)
        # Only the copies go in the engine's pool; it never gives back what temporaries took.
        with loaded.weights_pool():
            for copy, found in surveys.items():
                copy.stored = stored.allocate(kind, copy.weight, found, keep_original=True)
        for copy, found in surveys.items():
            copy.write(found)
        self.made = list(surveys)
        self.nbytes = sum(found.nbytes for found in surveys.values())
        loaded.extra_bytes += self.nbytes
        self._seconds = time.perf_counter() - started

    def _plan(
        self, kind: type[StoredWeight], wanted: Iterable[Copy], room: int
    ) -> dict[Copy, Survey]:
        no_room = f"past the bound of {text.size(self._bound)} ({envs.MAX_EXTRA_MEMORY.name})"
        surveys = {}
        for copy in wanted:
            found = kind.survey(copy.weight)
            # A lossy copy is made even if refused, so that an update gives a cold start's bits.
            if kind.is_lossless and (found.refusal or found.nbytes >= copy.weight.nbytes):
                reason = found.refusal or "it would not shrink: too many values are escapes"
                self.not_made[copy.name] = str(reason)
            elif found.nbytes > room:
                self.not_made[copy.name] = no_room
            else:
                surveys[copy] = found
                room -= found.nbytes
        if not surveys and no_room in self.not_made.values():
            raise RouteError(
                f"There is no room for packed weights: every layer is {no_room}. "
                "Raise that, give the engine more memory, or shorten its context."
            )
        return surveys

    def buffers(self) -> list[Tensor]:
        return [copy.stored.data for copy in self.made if copy.stored]

    def read_unpacked(self) -> dict[str, str]:
        return {copy.name: copy.refusal for copy in self.made if copy.refusal}

    def invalidate(self) -> None:
        for copy in self.made:
            copy.invalid = True

    def refresh(self) -> None:
        stale = [copy for copy in self.made if copy.is_stale()]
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
        bits = 8 * self.nbytes / sum(copy.weight.numel() for copy in self.made)
        return (
            f"{bits:.2f} bits a weight, packed in {self._seconds:.1f} s; the copies come out of "
            f"the KV cache, and may take {text.size(self._bound)}",
        )
