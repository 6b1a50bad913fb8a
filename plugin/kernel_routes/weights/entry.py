"""How a layer finds its weight in a format of ours: in place of the unpacked one, or beside it."""

import dataclasses
import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import StoredWeight, Survey
from kernel_routes.kernels.formats.pack import survey
from kernel_routes.ops import packing
from kernel_routes.weights import freed_tensor
from kernel_routes.weights.activity import NOW, is_serving, serving
from kernel_routes.weights.buffer import PackedBuffer
from kernel_routes.weights.temporaries import outside_pools
from kernel_routes.weights.values import Holder, State, Values, view_like
from kernel_routes.weights.write_watch import WriteWatch

UNWATCHABLE = "it was made in inference mode, where writes cannot be noticed"


class Entry:
    """One parameter of one module. It is read in packed form whenever it is a freed weight."""

    def __init__(self, name: str, module: Any, parameter: str = "weight") -> None:
        self.name = name
        self.module = module
        self.parameter = parameter
        self.path = f"{name}.{parameter}"
        self.stored: StoredWeight | None = None  # What `current` gave last.

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(self.module, self.parameter)
        return weight

    def current(self) -> StoredWeight | None:
        """None sends the caller to the weight itself."""
        weight = self.module._parameters.get(self.parameter)
        values = freed_tensor.values_of(weight)
        self.stored = None
        if values is not None and freed_tensor.is_whole(weight):
            values.flush()
            if values.buffer is not None:
                values.require_complete()
                values.buffer.note_capture()
                self.stored = values.buffer.stored
        return self.stored


def _require_same_layout(entry: Entry, stored: StoredWeight) -> None:
    weight = entry.weight
    is_alike = (weight.shape, weight.dtype) == (stored.shape, stored.dtype)
    if not (is_alike and weight.device == stored.device and weight.is_contiguous()):
        raise RouteError(
            f"An update changed the shape, strides, dtype or device of {entry.path}, which "
            "its packed copy cannot follow. Restart the server on the new weights."
        )


class CopiedEntry(Entry):
    """A stored copy beside the unpacked weight, which only a user's request brings about."""

    def __init__(self, name: str, module: Any, parameter: str = "weight") -> None:
        super().__init__(name, module, parameter)
        self.refusal: str | None = None  # Why the kernel reads the unpacked weight.
        self._is_invalid = False
        self._watch: WriteWatch | None = None

    def allocate(self, kind: type[StoredWeight], found: Survey) -> None:
        """Apart from `write`, so that the caller can pick the pool."""
        self._watch = WriteWatch(self.module, self.parameter)
        self.stored = packing.allocate(kind, self._watch.weight, found, keep_original=True)

    def write(self, found: Survey) -> None:
        assert self.stored is not None
        refusal = packing.write(self.stored, self.weight, found)
        self.refusal = None if refusal is None else str(refusal)
        self._is_invalid = False

    def invalidate(self) -> None:
        self._is_invalid = True

    def is_stale(self) -> bool:
        return self._watch is not None and (self._is_invalid or self._watch.changed())

    def current(self) -> StoredWeight | None:
        return None if self.is_stale() else self.stored

    def refresh(self) -> None:
        """Repacks in place, because captured graphs hold the copy's address."""
        if self.stored is None or self.weight.is_meta:  # A layer-by-layer reload is under way.
            return
        _require_same_layout(self, self.stored)
        if self.weight.is_inference():
            raise RouteError(
                f"An update replaced {self.path}, and {UNWATCHABLE}. "
                "Copy the new values into the weight instead."
            )
        if freed_tensor.values_of(self.weight):
            freed_tensor.restore(self.weight)
        self.invalidate()
        self._watch = WriteWatch(self.module, self.parameter)
        self.stored = dataclasses.replace(self.stored, original=self._watch.weight)
        self.write(survey(type(self.stored), self._watch.weight))


class Mode(enum.Enum):
    UNUSED = "the layer has no buffer, and reads the weight itself"
    FREED = "the weight's values live in the buffer"
    MIRRORED = "other code can write the weight unseen, so each step compares it with the buffer"


class FreedEntry(Entry):
    """An engine's layer. Its buffer stays in place, and takes any weight that the layer gets."""

    def __init__(
        self, name: str, module: Any, parameter: str = "weight", tied: Sequence[Any] = ()
    ) -> None:
        """`tied` holds the embeddings that look rows up in this weight."""
        super().__init__(name, module, parameter)
        self.mode = Mode.UNUSED
        self.tied = [table for table in tied if table is not module]
        self.values: Values | None = None  # While FREED.
        self._buffer: PackedBuffer | None = None
        self._weight: Tensor | None = None  # The tensor that the buffer was last packed for.

    def take_over(self, before_unpacking: Callable[["FreedEntry"], None]) -> None:
        """Of a weight that is freed. The callback is asked if the model reads it as it runs."""
        values = freed_tensor.values_of(self.weight)
        assert values is not None
        assert values.buffer is not None
        self._buffer = values.buffer
        self.stored = values.buffer.stored
        self._before_unpacking = before_unpacking
        self._hold(values)

    def _hold(self, values: Values) -> None:
        entry = weakref.ref(self)

        def before_unpacking() -> None:
            if (alive := entry()) is not None:
                alive._lose_values()

        values.holder = Holder.ENGINE
        values.before_unpacking = before_unpacking
        self.mode = Mode.FREED
        self.values = values
        self._weight = self.weight

    @property
    def is_captured(self) -> bool:
        return self._buffer is not None and self._buffer.is_captured

    def _lose_values(self) -> None:
        """The model reads the weight as it runs. The layer goes back to the engine, if it can."""
        self._before_unpacking(self)
        assert self.values is not None
        self.values.holder = Holder.USER
        self.values = None
        if self.is_captured:
            self.mode = Mode.MIRRORED
        else:
            self.mode = Mode.UNUSED
            self.stored = None
            self._buffer = None

    def _has_changed(self) -> bool:
        weight = self.module._parameters.get(self.parameter)
        if weight is not self._weight:
            return True
        values = self.values
        return values is not None and (
            values.state is not State.PACKED or freed_tensor.values_of(weight) is not values
        )

    def _is_untied(self) -> bool:
        return any(table.weight is not self.weight for table in self.tied)

    def is_stale(self) -> bool:
        if self.mode is Mode.UNUSED:
            return False
        return self.mode is Mode.MIRRORED or self._has_changed() or self._is_untied()

    def current(self) -> StoredWeight | None:
        buffer = self._buffer
        if buffer is None:
            return None
        # A step has compared the mirrored weights before it began.
        if self._has_changed() or (self.mode is Mode.MIRRORED and not is_serving()):
            self.refresh()
        if self.values is not None:
            self.values.require_complete()
        buffer.note_capture()
        return self.stored

    def refresh(self) -> None:
        """Repacks in place, because captured graphs hold the buffer's address."""
        weight, buffer = self.weight, self._buffer
        if buffer is None or weight.is_meta:  # A layer-by-layer reload is under way.
            return
        _require_same_layout(self, buffer.stored)
        if buffer.is_captured and self._is_untied():
            raise RouteError(
                f"An update untied {self.path} from its embedding, and CUDA graphs read both from "
                "one buffer. Give both the same weight, or restart the server on an untied model."
            )
        with NOW.lock, serving(False):
            if self.values is not None and freed_tensor.values_of(weight) is self.values:
                self._weight = weight
                self.values.flush()
                return
            try:
                self._follow(weight, buffer)
            except torch.OutOfMemoryError as error:
                NOW.report_out_of_memory(self.path, error)

    def _follow(self, weight: Tensor, buffer: PackedBuffer) -> None:
        """The layer has other values now. Whoever still refers to the old ones keeps them."""
        NOW.changes += 1
        if self.values is not None:
            self.values.leave_engine()
            self.values = None
        self.mode = Mode.MIRRORED
        self._weight = None  # Until the buffer is whole again.
        can_free = _can_free(weight)
        values = freed_tensor.values_of(weight)
        plain = weight.detach() if values is None else view_like(weight, values.read())

        def pack_if_changed() -> None:
            if not buffer.holds(plain):
                buffer.pack(plain)

        outside_pools(weight.device, pack_if_changed)
        self._weight = weight
        if can_free:
            if values is None:
                values = Values(weight, weight.device, Holder.ENGINE)
                freed_tensor.free_storage(weight, values)
            values.move_into(buffer, self.path)
            self._hold(values)


def _can_free(weight: Tensor) -> bool:
    """Whether every use of its values would go through a freed tensor."""
    values = freed_tensor.values_of(weight)
    if values is None:
        is_own = isinstance(weight, nn.Parameter) and not weight.requires_grad
        return is_own and not freed_tensor.is_aliased(weight)
    return (
        values.holder is Holder.USER and freed_tensor.is_whole(weight) and not values.is_exposed()
    )


def free(kind: type[StoredWeight], name: str, weight: Tensor, found: Survey) -> bool:
    """Packs an ordinary weight and frees its storage, unless the self-check fails."""
    # Or the packed form would be carved out of a freed block, and keep all of it reserved.
    torch.cuda.empty_cache()
    stored = packing.allocate(kind, weight, found, keep_original=False)
    packing.write(stored, weight, found)
    buffer = PackedBuffer(stored)
    if buffer.fails_self_check(weight):
        NOW.mispacked.append(name)
        return False
    values = Values(weight, weight.device, Holder.USER)
    values.move_into(buffer, name)
    freed_tensor.free_storage(weight, values)
    torch.cuda.empty_cache()
    return True
