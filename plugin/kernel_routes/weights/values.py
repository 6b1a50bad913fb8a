"""The values of a weight that is held only in packed form.

A read unpacks them. A write goes to an unpacked copy, which is packed again when the next weight
is opened, or the update ends.
"""

import contextlib
import contextvars
import logging
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from kernel_routes import envs
from kernel_routes.cuda import device as devices
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import StoredWeight, UnfitWeightError
from kernel_routes.kernels import unpack
from kernel_routes.ops import packing

_is_serving = contextvars.ContextVar("is_serving", default=False)
_being_written: "weakref.WeakSet[Values]" = weakref.WeakSet()
_unpacked_copies_made = 0


def unpacked_copies_made() -> int:
    """So far, of any weight. Values can turn stale only while they have such a copy."""
    return _unpacked_copies_made


def is_serving() -> bool:
    return _is_serving.get()


@contextlib.contextmanager
def serving(is_on: bool = True) -> Iterator[None]:
    """While the model runs, a weight that is read is taken to be read in every step."""
    token = _is_serving.set(is_on)
    try:
        yield
    finally:
        _is_serving.reset(token)


class Values:
    """One weight's values, behind its parameter and all views of that."""

    def __init__(self, name: str, packed: StoredWeight, log: logging.Logger) -> None:
        self.name, self.packed, self._log = name, packed, log
        self.is_restored = False  # Then the unpacked copy stays, since graphs may hold its address.
        self._plain: Tensor | None = None
        self._packed_version: int | None = None  # Of the unpacked copy, if the two agree.

    def refusal(self, what: str) -> RouteError:
        return RouteError(
            f"{self.name} is held only in packed form, so it has no {what}. "
            f"Take a copy with .clone() or .cpu(), or start with {envs.KEEP_ORIGINAL.name}=1."
        )

    def _unpack(self) -> Tensor:
        with torch.inference_mode(False):
            if (device := devices.index_of(self.packed.data)) is not None:
                return unpack.prepare(device, self.packed, self.packed.shape)(
                    self.packed
                ).contiguous()
            return packing.unpack(self.packed)

    def _hold(self, plain: Tensor) -> Tensor:
        global _unpacked_copies_made
        _unpacked_copies_made += 1
        self._plain, self._packed_version = plain, None
        return plain

    @property
    def has_unpacked_copy(self) -> bool:
        return self._plain is not None

    def read(self) -> Tensor:
        if self._plain is not None:
            return self._plain.to(self.packed.device)
        if not _is_serving.get():
            return self._unpack()
        if self.packed.data.is_cuda and torch.cuda.is_current_stream_capturing():
            raise self.refusal("storage for a CUDA graph to read")
        self._log.warning("The model reads %s itself, so it gets it back.", self.name)
        plain, self.is_restored = self._hold(self._unpack()), True
        self._packed_version = plain._version
        return plain

    def open(self) -> Tensor:
        """For writing. Only one weight stays open, which bounds an update's memory."""
        for other in _being_written - weakref.WeakSet([self]):
            other.settle()
        with torch.inference_mode(False), serving(False):
            plain = self._hold(self.read())
        _being_written.add(self)
        return plain

    def replace(self, values: Tensor) -> None:
        """As `.data = values` does: whoever holds `values` can go on writing the weight."""
        self._hold(values.detach())
        self.is_restored = True

    def invalidate(self) -> None:
        self._packed_version = None

    def is_stale(self) -> bool:
        return self._plain is not None and self._plain._version != self._packed_version

    def settle(self) -> UnfitWeightError | None:
        """Packs what was written. Values that do not fit wait on the host for more writes."""
        _being_written.discard(self)
        if self._plain is None or not self.is_stale():
            return None
        with torch.inference_mode(False), torch.no_grad():
            try:
                packing.repack(self.packed, self._plain.to(self.packed.device), grow=True)
            except UnfitWeightError as refusal:
                self._plain = self._plain if self.is_restored else self._plain.cpu()
                return refusal
        self._packed_version = self._plain._version
        self._plain = self._plain if self.is_restored else None
        return None
