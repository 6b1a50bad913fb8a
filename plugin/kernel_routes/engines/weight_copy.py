"""One layer's weight in a format of ours, beside the original or in its place."""

import dataclasses
import logging
from typing import Any

from torch import Tensor

from kernel_routes import envs
from kernel_routes.engines import released_weight
from kernel_routes.engines.weight_values import Values
from kernel_routes.engines.write_watch import WriteWatch
from kernel_routes.errors import RouteError
from kernel_routes.formats import stored
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.formats.stored import StoredWeight, Survey

UNWATCHABLE = "it was made in inference mode, where writes cannot be noticed"


class WeightCopy:
    def __init__(self, name: str, module: Any, why_keep: str | None = "") -> None:
        """With None for `why_keep`, the original may be freed."""
        self.name, self.module, self.why_keep = name, module, why_keep
        self.stored: StoredWeight | None = None  # Stays None if the values or the memory say no.
        self.refusal: str | None = None  # Why the kernel reads the original at present.
        self.values: Values | None = None  # If the original was freed.
        self._parameter, self._invalid = module.weight, False
        self._watch: WriteWatch | None = None

    def keep_beside(self, kind: type[StoredWeight], found: Survey) -> None:
        """Only allocates, so that the caller can pick the pool. `write` follows."""
        self._watch = WriteWatch(self.module)
        self.stored = stored.allocate(kind, self._watch.weight, found, keep_original=True)

    def write(self, found: Survey) -> None:
        assert self.stored is not None
        refusal = stored.write(self.stored, self.module.weight, found)
        self.refusal, self._invalid = None if refusal is None else str(refusal), False

    def replace_original(self, found: Survey, log: logging.Logger) -> None:
        self.stored = stored.allocate(PackedWeight, self._parameter, found, keep_original=False)
        stored.write(self.stored, self._parameter, found)
        self.values = Values(self.name, self.stored, log)
        released_weight.release(self._parameter, self.values)

    def invalidate(self) -> None:
        if self.values:
            self.values.invalidate()
        else:
            self._invalid = True

    def is_stale(self) -> bool:
        if self._watch is not None and (self._invalid or self._watch.changed()):
            return True
        return self.values is not None and (
            self.values.is_stale() or self.module._parameters.get("weight") is not self._parameter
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
        return self.stored

    def refresh(self) -> None:
        """Repacks in place, because captured graphs hold the copy's address."""
        new: Tensor = self.module.weight
        if self.stored is None or new.is_meta:  # Meta: a layer-by-layer reload is under way.
            return
        if (new.shape, new.dtype) != (self.stored.shape, self.stored.dtype) or (
            not new.is_contiguous()
        ):
            raise RouteError(
                f"An update changed the shape, strides or dtype of {self.name}.weight, which "
                "its packed copy cannot follow. Restart the server on the new weights."
            )
        if new.is_inference():
            raise RouteError(
                f"An update replaced {self.name}.weight, and {UNWATCHABLE}. "
                "Copy the new values into the weight instead."
            )
        if self.values is None:
            self._invalid, self._watch = True, WriteWatch(self.module)
            self.stored = dataclasses.replace(self.stored, original=self._watch.weight)
            self.write(self.stored.survey(self._watch.weight))
            return
        if new is not self._parameter or (self._watch is not None and self._watch.changed()):
            self._parameter, self._watch = new, WriteWatch(self.module)
            self.values.replace(self._watch.weight)
        if refusal := self.values.settle():
            raise RouteError(
                f"The update of {self.name}.weight does not fit its packed form: {refusal}. "
                "Nothing is served until an update fits. Restart on the new weights, or with "
                f"{envs.KEEP_ORIGINAL.name}=1."
            )
