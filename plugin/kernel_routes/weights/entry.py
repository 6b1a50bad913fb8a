"""One parameter in a format of ours, beside the original or in its place."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import StoredWeight, Survey
from kernel_routes.kernels.pack import survey
from kernel_routes.ops import packing
from kernel_routes.weights import released
from kernel_routes.weights.activity import NOW
from kernel_routes.weights.values import Values, fails_self_check
from kernel_routes.weights.write_watch import WriteWatch

UNWATCHABLE = "it was made in inference mode, where writes cannot be noticed"


class Entry:
    def __init__(
        self, name: str, module: Any, why_keep: str | None, parameter: str = "weight"
    ) -> None:
        """With None for `why_keep`, the original may be freed."""
        self.name, self.module, self.parameter, self.why_keep = name, module, parameter, why_keep
        self.path = f"{name}.{parameter}"
        self.stored: StoredWeight | None = None  # Stays None if the values or the memory say no.
        self.refusal: str | None = None  # Why the kernel reads the original at present.
        self.values: Values | None = None  # If the original was freed.
        self._parameter, self._invalid = self.weight, False
        self._watch: WriteWatch | None = None

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(self.module, self.parameter)
        return weight

    def keep_beside(self, kind: type[StoredWeight], found: Survey) -> None:
        """Only allocates, so that the caller can pick the pool. `write` follows."""
        self._watch = WriteWatch(self.module, self.parameter)
        self.stored = packing.allocate(kind, self._watch.weight, found, keep_original=True)

    def write(self, found: Survey) -> None:
        assert self.stored is not None
        refusal = packing.write(self.stored, self.weight, found)
        self.refusal, self._invalid = None if refusal is None else str(refusal), False

    def replace_original(self, kind: type[StoredWeight], found: Survey) -> None:
        """Unless the stored form fails the self-check."""
        stored = packing.allocate(kind, self._parameter, found, keep_original=False)
        packing.write(stored, self._parameter, found)
        if fails_self_check(stored, self._parameter):
            NOW.mispacked.append(self.path)
            return
        values = Values(self._parameter, self._parameter.device)
        values.hold_in(stored, self.path, is_blank=False)
        released.release(self._parameter, values)

    def invalidate(self) -> None:
        if self.values:
            self.values.invalidate()
        else:
            self._invalid = True

    def is_stale(self) -> bool:
        if self._watch is not None and (self._invalid or self._watch.changed()):
            return True
        return (
            self.stored is not None
            and self.values is not None
            and (
                self.values.is_stale()
                or self.module._parameters.get(self.parameter) is not self._parameter
            )
        )

    def is_only_packed(self) -> bool:
        """Then nothing but an unpacked copy or a new parameter can make it stale."""
        return self.values is not None and not (self.values.has_unpacked_copy or self._watch)

    def current(self) -> StoredWeight | None:
        """None sends the caller to the original."""
        if self.stored is not None and self.is_stale():
            if self.values is None:
                return None
            self.refresh()
        if (values := self.values) is not None:
            if values.lost_rows and not NOW.is_gated:
                raise RouteError(f"A write to {self.path} ran out of memory. Write it again.")
            if values.is_on_gpu and not values.is_pinned:
                values.is_pinned = torch._C._cuda_isCurrentStreamCapturing()
        return self.stored

    def refresh(self) -> None:
        """Repacks in place, because captured graphs hold the copy's address."""
        new = self.weight
        if self.stored is None or new.is_meta:  # Meta: a layer-by-layer reload is under way.
            return
        if (new.shape, new.dtype) != (self.stored.shape, self.stored.dtype) or (
            not new.is_contiguous()
        ):
            raise RouteError(
                f"An update changed the shape, strides or dtype of {self.path}, which "
                "its packed copy cannot follow. Restart the server on the new weights."
            )
        if new.is_inference():
            raise RouteError(
                f"An update replaced {self.path}, and {UNWATCHABLE}. "
                "Copy the new values into the weight instead."
            )
        if self.values is None:
            self._invalid, self._watch = True, WriteWatch(self.module, self.parameter)
            self.stored = dataclasses.replace(self.stored, original=self._watch.weight)
            self.write(survey(type(self.stored), self._watch.weight))
            return
        if new is not self._parameter or (self._watch is not None and self._watch.changed()):
            self._parameter, self._watch = new, WriteWatch(self.module, self.parameter)
            self.values.replace(self._watch.weight)
        self.values.settle()
