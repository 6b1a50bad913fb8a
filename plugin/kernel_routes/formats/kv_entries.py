"""The memory of an overflow pool, as csrc/formats/kv_pool.cuh lays it out. kv_pool.py sizes it."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import pinned

NO_ENTRY = -1
MAX_SEGMENTS = 4096


class Field(enum.IntEnum):
    """The struct's 64-bit words. The segments' addresses follow them."""

    DEVICE_FREE = 0
    HOST_FREE = 1
    HOST_RELEASED = 2
    LOST_SLOTS = 3
    HEAD = 4
    TAIL = 5
    CAPACITY = 6
    DEVICE_CAPACITY = 7
    SEGMENT_SHIFT = 8
    LOST_WORD = 9
    DEVICE_PART = 10


def entry_bytes(head_size: int) -> int:
    """Its patches, its owner and a cell of the free list."""
    return head_size + 8 + 4


class Part(NamedTuple):
    patches: Tensor  # uint8 [entries, head size]
    owners: Tensor  # Each entry's slot, by its address. Zero if it is free.
    cells: Tensor

    @classmethod
    def of(cls, memory: Tensor, head_size: int) -> "Part":
        count = len(memory) // entry_bytes(head_size)
        patches, owners, cells = memory.split((count * head_size, count * 8, count * 4))
        return cls(
            patches.view(count, head_size), owners.view(torch.int64), cells.view(torch.int32)
        )


class Column:
    """One field of every part, indexed by entry. It serves the CPU path."""

    def __init__(self, pieces: list[Tensor]) -> None:
        self._pieces = pieces

    def _locate(self, entries: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each piece, which of the entries it holds, and their indices in it."""
        first = 0
        for piece in self._pieces:
            is_here = (entries >= first) & (entries < first + len(piece))
            yield piece, is_here, entries[is_here] - first
            first += len(piece)

    def __getitem__(self, entries: Tensor) -> Tensor:
        found = self._pieces[0].new_empty((len(entries), *self._pieces[0].shape[1:]))
        for piece, is_here, indices in self._locate(entries):
            found[is_here] = piece[indices]
        return found

    def __setitem__(self, entries: Tensor, values: Tensor) -> None:
        for piece, is_here, indices in self._locate(entries):
            piece[indices] = values[is_here].to(piece.dtype)


class Entries:
    """Kernels find everything through `state`, which never moves, so graphs survive growth."""

    @torch.inference_mode(False)
    def __init__(
        self, head_size: int, device_capacity: int, segment_shift: int, device: torch.device | str
    ) -> None:
        self.head_size = head_size
        self.device_capacity = device_capacity
        self.segment_shift = segment_shift
        self.lost_byte = 255  # What fills a lost slot: 255 for NaNs, or 0.
        self.state = torch.zeros(len(Field) + MAX_SEGMENTS, dtype=torch.int64, device=device)
        memory = self.state.new_zeros(device_capacity * entry_bytes(head_size), dtype=torch.uint8)
        self.parts = [Part.of(memory, head_size)]
        self.clear(segments=0)

    @property
    def segments(self) -> int:
        return len(self.parts) - 1

    @property
    def capacity(self) -> int:
        return self.capacity_with(self.segments)

    def capacity_with(self, segments: int) -> int:
        return self.device_capacity + (segments << self.segment_shift)

    @property
    def segment_bytes(self) -> int:
        return entry_bytes(self.head_size) << self.segment_shift

    @property
    def host_bytes(self) -> int:
        return self.segments * self.segment_bytes

    @property
    def patches(self) -> Column:
        return Column([part.patches for part in self.parts])

    @property
    def owners(self) -> Column:
        return Column([part.owners for part in self.parts])

    @property
    def cells(self) -> Column:
        return Column([part.cells for part in self.parts])

    @torch.inference_mode(False)
    def add_segment(self) -> bool:
        """Whether there was memory for it. Its entries can be taken after the next reclaim."""
        if self.segments == MAX_SEGMENTS:
            return False
        if self.state.is_cuda:
            memory = pinned.allocate(self.state.get_device(), self.segment_bytes)
        else:
            memory = self.state.new_zeros(self.segment_bytes, dtype=torch.uint8)
        if memory is None:
            return False
        part = Part.of(memory, self.head_size)
        part.owners.zero_()
        self.state[len(Field) + self.segments].fill_(memory.data_ptr())
        self.parts.append(part)
        self.state[Field.CAPACITY].fill_(self.capacity)
        return True

    def clear(self, segments: int) -> None:
        """Frees every entry, and keeps that many segments. The device must be idle.

        It reads nothing from the device, whose memory an engine's sleep may have wiped.
        """
        del self.parts[1 + segments :]
        for part in self.parts:
            part.owners.zero_()
        torch.arange(self.device_capacity, out=self.parts[0].cells)
        words = [0] * len(Field)
        words[Field.DEVICE_FREE] = self.device_capacity
        words[Field.TAIL] = self.device_capacity
        words[Field.CAPACITY] = self.capacity
        words[Field.DEVICE_CAPACITY] = self.device_capacity
        words[Field.SEGMENT_SHIFT] = self.segment_shift
        words[Field.LOST_WORD] = self.lost_byte * 0x01010101
        words[Field.DEVICE_PART] = self.parts[0].patches.data_ptr()
        words += [part.patches.data_ptr() for part in self.parts[1:]]
        self.state[: len(words)].copy_(torch.tensor(words, device="cpu"))

    # The rest does on the CPU what kv_pool.cuh does in kernels.

    def _numbers(self, first: int | Tensor, count: int) -> Tensor:
        return first + torch.arange(count, device=self.state.device)

    def allocate(self, owners: Tensor) -> Tensor:
        """An entry for each of these slots, or NO_ENTRY once the pool is full."""
        state = self.state
        from_ring = min(len(owners), int(state[Field.DEVICE_FREE]))
        from_stack = min(len(owners) - from_ring, int(state[Field.HOST_FREE]))
        lost = len(owners) - from_ring - from_stack
        ring_cells = self._numbers(state[Field.HEAD], from_ring) % self.device_capacity
        state[Field.HEAD] += from_ring
        state[Field.DEVICE_FREE] -= from_ring
        state[Field.HOST_FREE] -= from_stack
        state[Field.LOST_SLOTS] += lost
        stack_cells = self._numbers(self.device_capacity + state[Field.HOST_FREE], from_stack)
        entries = self.cells[torch.cat((ring_cells, stack_cells))].long()
        self.parts[0].cells[ring_cells] = NO_ENTRY
        self.owners[entries] = owners[: len(entries)]
        return torch.cat((entries, entries.new_full((lost,), NO_ENTRY)))

    def release(self, entries: Tensor) -> None:
        """They must be taken, and all differ."""
        self.owners[entries] = torch.zeros_like(entries)
        on_device = entries[entries < self.device_capacity]
        cells = self._numbers(self.state[Field.TAIL], len(on_device)) % self.device_capacity
        self.parts[0].cells[cells] = on_device.int()
        self.state[Field.TAIL] += len(on_device)
        self.state[Field.DEVICE_FREE] += len(on_device)
        self.state[Field.HOST_RELEASED] += len(entries) - len(on_device)

    def rebuild_stack(self) -> None:
        owners = torch.cat([part.owners for part in self.parts])
        free = torch.nonzero(owners[self.device_capacity :] == 0).flatten()
        self.cells[self._numbers(self.device_capacity, len(free))] = self.device_capacity + free
        self.state[Field.HOST_FREE] = len(free)
        self.state[Field.HOST_RELEASED] = 0
