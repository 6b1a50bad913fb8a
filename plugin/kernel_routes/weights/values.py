"""The values of a weight that is held only in packed form.

A read unpacks them. A write goes to an unpacked copy, which is packed again when other weights need
the room, or the update ends.
"""

import functools
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from kernel_routes import envs
from kernel_routes.cuda import device as devices
from kernel_routes.cuda.stream_order import StreamOrder
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import StoredWeight, Survey
from kernel_routes.kernels import unpack
from kernel_routes.ops import packing
from kernel_routes.weights import round_trip, rows
from kernel_routes.weights.activity import NOW, is_serving

T = TypeVar("T")
_MOST_OPEN = 2  # Checkpoints alternate between a layer's two stacks of experts.
_LARGE_BYTES = 256 << 20  # The allocator's cache gets no block of this size to keep.
_open: "weakref.WeakKeyDictionary[Values, None]" = weakref.WeakKeyDictionary()  # Oldest first.
_streams = StreamOrder()
_MOST_PADDING = 1 / 16  # Of a vocabulary's rows.


@functools.cache
def _other_thread(process_id: int) -> ThreadPoolExecutor:
    """It is kept, since a thread's first CUDA call costs more than packing a layer."""
    return ThreadPoolExecutor(1, "kernel-routes")


def outside_pools(device: torch.device, work: Callable[[], T]) -> T:
    """Engines load into a pool that never gives temporaries back. It takes one thread's only."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        with torch.inference_mode(False), torch.no_grad():
            return work()
    _streams.join(device)  # Weight transfers write from several.
    stream = torch.cuda.current_stream(device)

    def on_this_stream() -> T:
        with torch.cuda.device(device), torch.cuda.stream(stream), torch.no_grad():
            return work()

    return _other_thread(os.getpid()).submit(on_this_stream).result()


def fails_self_check(packed: StoredWeight, source: Tensor) -> bool:
    is_checked = envs.is_on(envs.SELF_CHECK, on_gpu=packed.data.is_cuda)
    return is_checked and not round_trip.comes_back(packed, source)


class Values:
    """One weight's values, behind its parameter and all views of that. They start as zeros."""

    def __init__(self, like: Tensor, device: torch.device) -> None:
        self.shape, self.dtype, self.device = tuple(like.shape), like.dtype, device
        self.name, self.nbytes, self.is_on_gpu = "A weight", like.nbytes, device.type == "cuda"
        self.packed: StoredWeight | None = None
        self.views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # Until a store takes them, any use that needs storage gets it. Then the store is asked.
        self.on_restore: Callable[[], None] | None = None
        self.is_restored = False  # Then the unpacked copy stays, since graphs may hold its address.
        self.is_pinned = False  # The same for the packed form, by a graph or by an engine's pool.
        self.lost_rows = 0  # Their last write found no memory.
        self._plain: Tensor | None = None
        self._packed_version: int | None = None  # Of the unpacked copy, if the two agree.
        self._header: list[int] = []
        self._blank_rows, self._has_filler = rows.every_row(self.shape), False
        self._written_rows = self._replaced_rows = 0  # Since the last packing.

    def refusal(self, what: str) -> RouteError:
        return RouteError(
            f"{self.name} is held only in packed form, so it has no {what}. "
            f"Take a copy with .clone() or .cpu(), or start with {envs.KEEP_ORIGINAL.name}=1."
        )

    def hold_in(self, packed: StoredWeight, name: str, *, is_blank: bool) -> None:
        self.packed, self.name = packed, name
        if is_blank:
            self._clear()
        else:
            self._header, self._blank_rows = packed.header.tolist(), 0

    def _clear(self) -> None:
        """Zero bytes are zero values, in every format."""
        assert self.packed is not None
        self.packed.make_room(Survey(0))
        self.packed.data.zero_()
        self._header = self.packed.header_words(0)
        self.packed.header.copy_(torch.tensor(self._header, device="cpu"))
        self._blank_rows, self._has_filler = rows.every_row(self.shape), False

    def notice_wipe(self) -> None:
        """After a sleep that kept no backup, or a packing that was cut short."""
        if self.packed is not None and self.packed.header.tolist() != self._header:
            self._clear()

    def _unpack(self) -> Tensor:
        packed = self.packed
        if packed is None or self._blank_rows == rows.every_row(self.shape):
            return torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        if (device := devices.index_of(packed.data)) is None:
            plain = packing.unpack(packed)
        else:
            plain = unpack.prepare(device, packed, self.shape)(packed).contiguous()
        for run in rows.runs(self._blank_rows):
            plain.flatten(0, -2)[run] = 0
        return plain

    def _hold(self, plain: Tensor) -> Tensor:
        NOW.changes += 1
        self._plain, self._packed_version = plain, None
        return plain

    @property
    def has_unpacked_copy(self) -> bool:
        return self._plain is not None

    def restore(self) -> Tensor:
        """An unpacked copy that stays."""
        if not self.is_restored:
            if self.is_on_gpu and torch.cuda.is_current_stream_capturing():
                raise self.refusal("storage for a CUDA graph to read")
            if self.on_restore:
                self.on_restore()
            _open.pop(self, None)
            if self._plain is None:
                with torch.inference_mode(False):
                    self._packed_version = self._hold(self._unpack())._version
            self.is_restored = True
            if self.on_restore and not self.is_pinned:
                self.packed = None
        assert self._plain is not None
        return self._plain

    def read(self) -> Tensor:
        if self.packed is None or is_serving():
            return self.restore()
        if self._plain is None:
            return outside_pools(self.device, self._unpack)
        if self.is_on_gpu:
            _streams.join(self.device)
        return self._plain

    def replace(self, values: Tensor) -> None:
        """As `.data = values` does: whoever holds `values` can go on writing the weight."""
        _open.pop(self, None)
        self._hold(values.detach())
        self.is_restored, self.lost_rows, self._blank_rows = True, 0, 0

    def _lose(self, lost_rows: int, error: Exception) -> None:
        self.lost_rows |= lost_rows
        NOW.changes += 1
        failure = f"There is no memory to update {self.name}. {str(error).partition('. GPU ')[0]}"
        if not (NOW.updates or NOW.is_supervised):
            raise torch.OutOfMemoryError(failure) from error
        NOW.failure = NOW.failure or failure

    def _unpack_for_writing(self, most_open: int) -> None:
        while len(_open) >= most_open:
            next(iter(_open)).settle(is_final=False)
        if self.nbytes > _LARGE_BYTES:
            torch.cuda.empty_cache()
        self._hold(outside_pools(self.device, self._unpack))

    def open(self, view: Tensor, *, replaces: bool) -> Tensor | None:
        """What a write to that view goes to, or None to drop it. `replaces` reads nothing of it."""
        if self.packed is None:
            return self.restore()
        written = rows.spanned_by(view, self.shape[-1] * self.dtype.itemsize)
        if self._plain is None:
            try:
                try:
                    self._unpack_for_writing(_MOST_OPEN)
                except torch.OutOfMemoryError:
                    self._unpack_for_writing(1)
            except torch.OutOfMemoryError as error:
                self._lose(written, error)
                return None
        elif self.is_on_gpu:
            _streams.join(self.device)
        if not self.is_restored:
            _open.pop(self, None)
            _open[self] = None
        self._written_rows |= written
        self._replaced_rows |= written if replaces else 0
        self._packed_version = None
        return self._plain

    def write_through(self, view: Tensor, source: object) -> bool:
        """Takes a loader's write to a head or an embedding, which is too large to unpack for it.

        That is a tensor for the vocabulary's rows, or 0 for the padding after them.
        """
        packed, is_closed = self.packed, self._plain is None and not self._has_filler
        if not (packed and is_closed and self.nbytes > _LARGE_BYTES):
            return False
        is_whole_rows = view.shape[1:] == self.shape[1:] and view.stride() == (self.shape[1], 1)
        if not (is_whole_rows and view.dtype == self.dtype and packing.can_repack_in_bands(packed)):
            return False
        written = rows.spanned_by(view, self.shape[1] * self.dtype.itemsize)
        padding = rows.every_row(self.shape) & ~written
        if isinstance(source, Tensor):
            is_start = view.storage_offset() == 0 and source.shape == view.shape
            has_little_padding = padding.bit_count() <= _MOST_PADDING * self.shape[0]
            if not (is_start and has_little_padding) or padding & ~self._blank_rows:
                return False
            try:
                is_right = outside_pools(self.device, lambda: self._pack_in_bands(source))
            except torch.OutOfMemoryError as error:
                self._clear()
                self._lose(written, error)
                return True
            if not is_right:
                self._give_up_packing()
                return False
            self._header, self._blank_rows = packed.header.tolist(), padding
        elif not (isinstance(source, int) and source == 0) or written & ~self._blank_rows:
            return False
        self.lost_rows &= ~written
        NOW.changes += 1
        return True

    def _pack_in_bands(self, source: Tensor) -> bool:
        assert self.packed is not None
        packing.repack_in_bands(self.packed, source)
        return not self._is_mispacked(source)

    def _is_mispacked(self, source: Tensor) -> bool:
        """Only while the model loads: the weights that a store has taken are past the check."""
        assert self.packed is not None
        return self.on_restore is None and fails_self_check(self.packed, source)

    def _give_up_packing(self) -> None:
        NOW.mispacked.append(self.name)
        self.packed = None
        self.restore()

    def invalidate(self) -> None:
        self._packed_version = None

    def is_stale(self) -> bool:
        if self._plain is None:
            return self._has_filler
        return self.packed is not None and self._plain._version != self._packed_version

    def _pack(self, filled_rows: int) -> None:
        assert self.packed is not None
        plain = self._unpack() if self._plain is None else self._plain
        # Zeros are escapes. Rows that are still to come get a real row's values, which cost less.
        for run in rows.runs(filled_rows):
            real = next(rows.runs(rows.every_row(self.shape) & ~filled_rows)).start
            plain.flatten(0, -2)[run] = plain.flatten(0, -2)[real]
        packing.repack(self.packed, plain, grow=True)
        self._header = self.packed.header.tolist()
        if self._is_mispacked(plain):
            for run in rows.runs(filled_rows):
                plain.flatten(0, -2)[run] = 0
            self._hold(plain)
            self._give_up_packing()

    def settle(self, *, is_final: bool = True) -> None:
        """Packs what was written. Unless `is_final`, other rows may be yet to come."""
        _open.pop(self, None)
        if not self.is_stale():
            return
        written, replaced = self._written_rows, self._replaced_rows
        blank = 0 if is_final or not written else self._blank_rows & ~written
        self._written_rows = self._replaced_rows = 0
        try:
            outside_pools(self.device, lambda: self._pack(blank))
        except torch.OutOfMemoryError as error:
            self._release_copy()
            if self.packed is not None and not self.packed.header[0]:
                self._clear()
                written = self._blank_rows
            return self._lose(written or rows.every_row(self.shape), error)
        self._blank_rows, self._has_filler = blank, blank != 0
        self.lost_rows &= 0 if self.is_restored else ~replaced
        self._release_copy()

    def _release_copy(self) -> None:
        if self.is_restored and self._plain is not None:
            self._packed_version = self._plain._version
        else:
            self._plain = None
            if self.nbytes > _LARGE_BYTES:
                torch.cuda.empty_cache()


def settle_all() -> None:
    """Packs the weights that are open for writing."""
    with NOW.lock:
        for values in list(_open):
            values.settle()
