"""The values of a freed weight: what a storage is to an ordinary tensor.

A read unpacks them. A write goes to an unpacked copy, which is packed again when other weights need
the room, or the update ends.
"""

import enum
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from kernel_routes import envs
from kernel_routes.errors import RouteError
from kernel_routes.ops import packing
from kernel_routes.weights import rows
from kernel_routes.weights.activity import NOW, is_serving
from kernel_routes.weights.buffer import PackedBuffer
from kernel_routes.weights.temporaries import join_streams, outside_pools

_MOST_OPEN = 2  # Checkpoints alternate between a layer's two stacks of experts.
_LARGE_BYTES = 256 << 20  # The allocator's cache gets no block of this size to keep.
_MOST_PADDING = 1 / 16  # Of a vocabulary's rows.
_MOST_STAGED = 1 / 4  # Of a weight's bytes, in host memory.


class State(enum.Enum):
    BLANK = "zeros, with no memory yet"
    PACKED = "in the packed buffer"
    OPEN = "in an unpacked copy that is being written"
    SUSPENDED = "packed to make room for another weight, with more writes to come"
    UNPACKED = "in ordinary storage"


class Holder(enum.Enum):
    LOADER = "an engine that is still building or loading the model"
    ENGINE = "a layer that an engine serves from the packed buffer"
    USER = "nothing but the tensors that refer to them"


def view_like(view: Tensor, whole: Tensor) -> Tensor:
    """The view that a freed tensor stands for, of a tensor that has storage."""
    offset = view.storage_offset() + whole.storage_offset() * whole.itemsize // view.itemsize
    empty = whole.new_empty(0, dtype=view.dtype)
    return empty.set_(whole.untyped_storage(), offset, view.shape, view.stride())


def shares_storage(plain: Tensor) -> bool:
    storage = plain.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata) - 1  # One is `storage` itself.
    return users > 1 or storage.nbytes() != plain.nbytes


class _Unfinished:
    """The weights whose writes are not packed yet, each kind with the oldest first."""

    def __init__(self) -> None:
        self._weights = weakref.WeakKeyDictionary["Values", None]()

    def touch(self, values: "Values") -> None:
        self.discard(values)
        self._weights[values] = None

    def discard(self, values: "Values") -> None:
        self._weights.pop(values, None)

    def in_state(self, state: State) -> list["Values"]:
        return [values for values in self._weights if values.state is state]


_unfinished = _Unfinished()


class Values:
    """One weight's values, behind its parameter and all views of that. They start as zeros."""

    def __init__(self, like: Tensor, device: torch.device, holder: Holder) -> None:
        self.shape = tuple(like.shape)
        self.dtype = like.dtype
        self.device = device
        self.nbytes = like.nbytes
        self.name = "A weight"
        self.holder = holder
        self.state = State.BLANK
        self.buffer: PackedBuffer | None = None  # While PACKED, OPEN or SUSPENDED.
        self.rows = rows.RowLog(blank=rows.every_row(self.shape))
        self.views = weakref.WeakValueDictionary[int, Tensor]()
        self.must_stay_unpacked = False  # Other code has the storage's address, or reads each step.
        # The engine's layer is told before it loses them, and may refuse.
        self.before_unpacking: Callable[[], None] = lambda: None
        self._plain: Tensor | None = None  # While OPEN or UNPACKED.
        self._staged: list[tuple[Tensor, Tensor]] = []  # While SUSPENDED: layouts and host values.
        self._staged_bytes = 0

    @classmethod
    def sharing(cls, plain: Tensor) -> "Values":
        """Values that live in this tensor's storage."""
        values = cls(plain, plain.device, Holder.USER)
        values._enter(State.UNPACKED, Tensor.detach(plain))
        return values

    def _enter(self, state: State, plain: Tensor | None = None) -> None:
        was_open = self.state is State.OPEN
        NOW.changes += 1
        self.state = state
        self._plain = plain
        self._staged = []
        self._staged_bytes = 0
        if state is State.UNPACKED:
            self.buffer = None
        if state in (State.OPEN, State.SUSPENDED):
            _unfinished.touch(self)
        else:
            _unfinished.discard(self)
        if was_open and self.nbytes > _LARGE_BYTES:
            torch.cuda.empty_cache()

    def refusal(self, what: str) -> RouteError:
        advice = "Take a copy with .clone()"
        if self.holder is Holder.ENGINE:
            advice += f", or start the engine with {envs.KEEP_ORIGINAL.name}=1"
        return RouteError(
            f"{self.name} is held only in packed form, so it has no {what}. {advice}."
        )

    def move_into(self, buffer: PackedBuffer, name: str) -> None:
        """The buffer must hold these values already."""
        self.buffer = buffer
        self.name = name
        self.rows = rows.RowLog(blank=0)
        self._enter(State.PACKED)

    def start_blank_in(self, buffer: PackedBuffer, name: str) -> None:
        self.buffer = buffer
        self.name = name
        self._clear()

    def leave_engine(self) -> None:
        """The layer needs its buffer for other values, so these go on in a copy of it."""
        self.flush()
        if self.buffer is not None:
            self.buffer = outside_pools(self.device, self.buffer.clone)
        self.holder = Holder.USER
        self.before_unpacking = lambda: None

    def _clear(self) -> None:
        assert self.buffer is not None
        self.buffer.clear()
        self.rows.blank = rows.every_row(self.shape)
        self.rows.forget_writes()
        self._enter(State.PACKED)

    def notice_wipe(self) -> None:
        if self.buffer is not None and not self.buffer.is_intact():
            self._clear()

    def _unpack(self) -> Tensor:
        if self.buffer is None or self.rows.blank == rows.every_row(self.shape):
            plain = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        else:
            plain = self.buffer.unpack()
            rows.zero(plain, self.rows.blank)
        for layout, staged in self._staged:
            view_like(layout, plain).copy_(staged)
        return plain

    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def require_no_users_graph(self) -> None:
        """Nothing would keep the buffer alive for such a graph, or bring it up to date."""
        if self.holder is Holder.USER and self.buffer is not None and self.buffer.is_captured:
            raise self.refusal("way to change its storage while a CUDA graph reads it")

    def require_complete(self) -> None:
        """An engine's call may go on, since it reports lost writes itself once it has ended."""
        if self.rows.lost and not (NOW.is_gated or NOW.is_in_engines_call):
            raise RouteError(f"A write to {self.name} ran out of memory. Write it again.")

    def unpack_for_good(self) -> Tensor:
        if self.state is not State.UNPACKED:
            if self._is_capturing():
                raise self.refusal("storage for a CUDA graph to read")
            self.require_no_users_graph()
            self.require_complete()
            with torch.inference_mode(False):
                plain = self._unpack() if self._plain is None else self._plain
            self.before_unpacking()
            self._enter(State.UNPACKED, plain)
        assert self._plain is not None
        return self._plain

    def read(self) -> Tensor:
        if self.holder is Holder.ENGINE and is_serving():  # Then it is read in every step.
            plain = self.unpack_for_good()
            self.must_stay_unpacked = True
            return plain
        if self.state is State.BLANK:
            return self.unpack_for_good()
        if self._plain is None:
            self.require_complete()
            return outside_pools(self.device, self._unpack)
        if self.state is State.OPEN:
            join_streams(self.device)
        elif self._is_capturing():
            self.must_stay_unpacked = True
        return self._plain

    def is_exposed(self) -> bool:
        """Whether they can be read or written other than through a freed tensor."""
        if self.state is not State.UNPACKED:
            return self.buffer is not None and self.buffer.is_captured
        assert self._plain is not None
        return self.must_stay_unpacked or shares_storage(self._plain)

    def _lose(self, lost_rows: int, error: Exception) -> None:
        self.rows.lost |= lost_rows
        NOW.changes += 1
        NOW.report_out_of_memory(self.name, error)

    def _rows_of(self, view: Tensor) -> int:
        return rows.spanned_by(view, self.shape[-1] * self.dtype.itemsize)

    def _open(self, most_open: int) -> None:
        while len(others := _unfinished.in_state(State.OPEN)) >= most_open:
            others[0].suspend()
        if self.nbytes > _LARGE_BYTES:
            torch.cuda.empty_cache()
        self._enter(State.OPEN, outside_pools(self.device, self._unpack))

    def open(self, view: Tensor, *, overwrites: bool) -> bool:
        """Makes `read` give what a write to that view must go to. False drops the write."""
        if self.buffer is None:
            self.unpack_for_good()
            return True
        written = self._rows_of(view)
        if self.state is State.OPEN:
            _unfinished.touch(self)
        else:
            try:
                try:
                    self._open(_MOST_OPEN)
                except torch.OutOfMemoryError:
                    self._open(1)
            except torch.OutOfMemoryError as error:
                # An engine must not serve half of an update. Any other caller sees the error.
                is_update = self.holder is not Holder.USER and overwrites
                self._lose(written if is_update or NOW.is_in_engines_call else 0, error)
                return False
        self.rows.note_write(written, overwrites=overwrites)
        return True

    def stage(self, view: Tensor, source: Tensor) -> bool:
        """Takes a small write to a suspended weight into host memory.

        A checkpoint that interleaves many weights would else repack a whole one for each write.
        """
        staged_bytes = self._staged_bytes + view.nbytes
        if self.state is not State.SUSPENDED or staged_bytes > _MOST_STAGED * self.nbytes:
            return False
        layout = view_like(view, torch.empty(self.shape, dtype=self.dtype, device="meta"))
        staged = torch.empty(view.shape, dtype=view.dtype, device="cpu").copy_(source)
        self._staged.append((layout, staged))
        self._staged_bytes = staged_bytes
        self.rows.note_write(self._rows_of(view), overwrites=True)
        return True

    def write_vocabulary(self, view: Tensor, source: object) -> bool:
        """Takes a loader's write to a head or an embedding, which is too large to unpack for it.

        That is a tensor for the vocabulary's rows, or 0 for the padding after them.
        """
        buffer = self.buffer
        if buffer is None or self.state is not State.PACKED or self.nbytes <= _LARGE_BYTES:
            return False
        is_whole_rows = view.shape[1:] == self.shape[1:] and view.stride() == (self.shape[1], 1)
        if not (is_whole_rows and view.dtype == self.dtype):
            return False
        if not packing.can_repack_in_bands(buffer.stored):
            return False
        written = self._rows_of(view)
        if isinstance(source, Tensor):
            return self._write_in_bands(buffer, view, source)
        if not (isinstance(source, int) and source == 0) or written & ~self.rows.blank:
            return False
        self.rows.lost &= ~written
        NOW.changes += 1
        return True

    def _write_in_bands(self, buffer: PackedBuffer, view: Tensor, source: Tensor) -> bool:
        written = self._rows_of(view)
        padding = rows.every_row(self.shape) & ~written
        is_start = view.storage_offset() == 0 and source.shape == view.shape
        has_little_padding = padding.bit_count() <= _MOST_PADDING * self.shape[0]
        if not (is_start and has_little_padding) or padding & ~self.rows.blank:
            return False

        def pack() -> bool:
            buffer.pack_in_bands(source)
            return not self._is_mispacked(buffer, source)

        try:
            is_right = outside_pools(self.device, pack)
        except torch.OutOfMemoryError as error:
            self._clear()
            self._lose(written, error)
            return True
        if not is_right:
            self._clear()
            self.unpack_for_good()
            return False
        self.rows.note_write(written, overwrites=True)
        self.rows.note_packed(blank=padding)
        NOW.changes += 1
        return True

    def _is_mispacked(self, buffer: PackedBuffer, source: Tensor) -> bool:
        """Only while the model loads: the weights that are served are past the check."""
        if self.holder is Holder.LOADER and buffer.fails_self_check(source):
            NOW.mispacked.append(self.name)
            return True
        return False

    def _pack(self, blank: int) -> Tensor | None:
        """Returns the unpacked values only if the packed form failed the self-check."""
        assert self.buffer is not None
        plain = self._unpack() if self._plain is None else self._plain
        rows.fill_blank(plain, blank)
        self.buffer.pack(plain)
        if not self._is_mispacked(self.buffer, plain):
            return None
        rows.zero(plain, blank)
        return plain

    def _close(self, state: State, blank: int) -> None:
        try:
            mispacked = outside_pools(self.device, lambda: self._pack(blank))
        except torch.OutOfMemoryError as error:
            if self._plain is not None and not NOW.is_in_engines_call:
                rows.zero(self._plain, blank)  # It stays open, so nothing is lost.
                raise
            lost = self.rows.written or rows.every_row(self.shape)
            self.rows.forget_writes()
            self._enter(State.SUSPENDED if self.rows.blank else State.PACKED)
            if self.buffer is not None and not self.buffer.is_intact():
                self._clear()
                lost = rows.every_row(self.shape)
            self._lose(lost, error)
            return
        self.rows.note_packed(blank=blank)
        if mispacked is None:
            self._enter(state)
        else:
            self._enter(State.UNPACKED, mispacked)

    def suspend(self) -> None:
        """Packs what was written, although other rows may be yet to come."""
        written = self.rows.written
        self._close(State.SUSPENDED, blank=self.rows.blank & ~written if written else 0)

    def flush(self) -> None:
        """Brings the packed form up to date."""
        if self.state is State.PACKED:
            return
        with NOW.lock:
            if self.state is State.SUSPENDED and not (self.rows.written or self.rows.blank):
                self._enter(State.PACKED)
            elif self.state in (State.OPEN, State.SUSPENDED):
                self._close(State.PACKED, blank=0)


def flush_all() -> None:
    """Packs every write. Rows that a suspended weight still waits for are left to the next step."""
    with NOW.lock:
        for values in _unfinished.in_state(State.OPEN):
            values.flush()
        for values in _unfinished.in_state(State.SUSPENDED):
            if not values.rows.blank & ~values.rows.written:
                values.flush()
            elif values.rows.written:
                values.suspend()
