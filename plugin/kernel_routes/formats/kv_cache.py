"""The lossless packed KV cache, and the plain one. csrc/formats/kv_slot.cuh has the layout."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kernel_routes.formats.kv_entries import NO_ENTRY

if TYPE_CHECKING:
    from kernel_routes.formats.kv_pool import OverflowPool

HEAD_SIZES = (64, 128, 256)
HEADER_BYTES = 16
MAX_ESCAPES = 7
_WINDOW_SIZE = 8
_MAX_BASE = 128 - _WINDOW_SIZE
_OVERFLOW_BIT = 0x80


def check_head_size(head_size: int) -> None:
    if head_size not in HEAD_SIZES:
        raise ValueError(f"The head size must be 64, 128 or 256, not {head_size}.")


def slot_bytes(head_size: int) -> int:
    """What one token's key and value take, for one head."""
    check_head_size(head_size)
    return 3 * head_size + HEADER_BYTES


def check_aligned(name: str, tensor: Tensor) -> None:
    """The kernels move rows 16 bytes at a time."""
    steps = [stride * tensor.element_size() for stride in tensor.stride()[:-1]]
    if tensor.stride(-1) != 1 or any(offset % 16 for offset in (tensor.data_ptr(), *steps)):
        raise ValueError(
            f"The rows of {name} must be contiguous and start on 16-byte boundaries. "
            f"Its strides are {tensor.stride()}, from offset {tensor.storage_offset()}."
        )


@dataclass(frozen=True, eq=False)
class PackedKVCache:
    """One layer's cache. Zero bytes are a slot of zeros."""

    slots: Tensor  # uint8 [pages, KV heads, page size, slot bytes], in any order in memory.
    pool: "OverflowPool"

    def __post_init__(self) -> None:
        size = slot_bytes(self.head_size)
        if self.slots.dtype != torch.uint8:
            raise TypeError(f"A packed cache must be uint8, not {self.slots.dtype}.")
        if self.slots.ndim != 4 or self.slots.shape[3] != size or self.slots.numel() == 0:
            raise ValueError(
                f"A packed cache of head size {self.head_size} must have shape "
                f"[pages, KV heads, page size, {size}], not {list(self.slots.shape)}."
            )
        if self.slots.device != self.pool.state.device:
            raise ValueError("A packed cache and its overflow pool must be on one device.")
        check_aligned("a packed cache", self.slots)
        self.pool.track(self.slots)

    @property
    def head_size(self) -> int:
        return self.pool.head_size

    @property
    def dtype(self) -> torch.dtype:
        """The type of the keys and values that it holds."""
        return torch.bfloat16

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.slots,)


@dataclass(frozen=True, eq=False)
class PlainKVCache:
    """Views of an engine's own cache, as [pages, KV heads, page size, head size]."""

    keys: Tensor
    values: Tensor

    def __post_init__(self) -> None:
        keys, values = self.tensors
        if keys.dtype not in (torch.bfloat16, torch.float16) or values.dtype != keys.dtype:
            raise TypeError(
                f"A plain cache must be bfloat16 or float16, not {keys.dtype} and {values.dtype}."
            )
        if keys.ndim != 4 or keys.numel() == 0:
            raise ValueError(
                "A plain cache must have shape [pages, KV heads, page size, head size], "
                f"not {list(keys.shape)}."
            )
        if (keys.shape, keys.stride(), keys.device) != (
            values.shape,
            values.stride(),
            values.device,
        ):
            raise ValueError("A plain cache's keys and values must have one layout and device.")
        check_head_size(self.head_size)
        check_aligned("a plain cache's keys", keys)
        check_aligned("a plain cache's values", values)

    @property
    def head_size(self) -> int:
        return self.keys.shape[3]

    @property
    def dtype(self) -> torch.dtype:
        return self.keys.dtype

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.keys, self.values


KVCache = PackedKVCache | PlainKVCache


class Encoded(NamedTuple):
    slots: Tensor  # uint8 [count, slot bytes]. Those that overflow still need a pool entry.
    patches: Tensor  # uint8 [count, head size], as the pool holds them.


def _to_byte_order(values: Tensor) -> Tensor:
    return torch.unflatten(values, 1, (-1, 2, 8)).transpose(2, 3).flatten(1)


def _from_byte_order(values: Tensor) -> Tensor:
    return torch.unflatten(values, 1, (-1, 8, 2)).transpose(2, 3).flatten(1)


def _to_nibble_order(values: Tensor) -> Tensor:
    """From byte order."""
    return torch.unflatten(values, 1, (-1, 2, 16)).transpose(2, 3).flatten(1)


def _from_nibble_order(values: Tensor) -> Tensor:
    return torch.unflatten(values, 1, (-1, 16, 2)).transpose(2, 3).flatten(1)


def _pack_nibbles(nibbles: Tensor) -> Tensor:
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).to(torch.uint8)


def _unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=2).flatten(1).int()


def _best_bases(exponents: Tensor) -> Tensor:
    """For each row, the lowest base whose window covers the most values."""
    histograms = exponents.new_zeros((*exponents.shape[:-1], 128))
    histograms.scatter_add_(-1, exponents.long(), torch.ones_like(exponents))
    return histograms.unfold(-1, _WINDOW_SIZE, 1).sum(-1).argmax(-1).int()


def encode(keys: Tensor, values: Tensor) -> Encoded:
    """From two BF16 [count, head size]."""
    head_size = keys.shape[1]
    bits = torch.cat((keys.view(torch.int16), values.view(torch.int16)), dim=1).int()
    bits = _to_byte_order(bits)
    exponents = bits >> 8 & 127
    bases = _best_bases(exponents.unflatten(1, (2, head_size)))
    each_base = bases.repeat_interleave(head_size, dim=1)
    offsets = (exponents - each_base) % _WINDOW_SIZE
    nibbles = _to_nibble_order(bits >> 12 & 8 | offsets)
    patches = _to_nibble_order(((each_base + offsets) ^ exponents) >> 3)

    overflows = patches.count_nonzero(dim=1) > MAX_ESCAPES
    no_escape = 1 << 16  # It sorts last, and is zero in 16 bits.
    numbers = torch.arange(2 * head_size, device=keys.device)
    escapes = torch.where(patches != 0, numbers << 4 | patches, no_escape)
    escapes = escapes.topk(MAX_ESCAPES, largest=False).values % no_escape
    escapes[overflows] = 0
    first_word = bases[:, 0] | overflows * _OVERFLOW_BIT | bases[:, 1] << 8
    header = torch.cat((first_word[:, None], escapes), dim=1).to(torch.int16).view(torch.uint8)

    low_bytes = (bits & 255).to(torch.uint8)
    slots = torch.cat((low_bytes, _pack_nibbles(nibbles), header), dim=1)
    return Encoded(slots, _pack_nibbles(patches))


def has_overflowed(slots: Tensor) -> Tensor:
    return slots[..., -HEADER_BYTES] & _OVERFLOW_BIT != 0


def entry_field(slots: Tensor) -> Tensor:
    """A view of where each slot keeps its pool entry, if it has overflowed."""
    return slots.view(torch.int32)[..., -3]


def named_entries(slots: Tensor, capacity: int) -> Tensor:
    """The entry that each slot's header names, or NO_ENTRY."""
    entries = entry_field(slots).long()
    is_named = has_overflowed(slots) & (entries >= 0) & (entries < capacity)
    return entries.where(is_named, NO_ENTRY)


def lost_slot(head_size: int, fill: int) -> Tensor:
    """For a slot that found the pool full. A fill of 255 reads as NaNs, and one of 0 as zeros."""
    slot = torch.zeros((1, slot_bytes(head_size)), dtype=torch.uint8, device="cpu")
    slot[:, :-HEADER_BYTES] = fill
    slot[:, -HEADER_BYTES : -HEADER_BYTES + 2] = fill & _MAX_BASE
    slot[:, -HEADER_BYTES] |= _OVERFLOW_BIT
    entry_field(slot).fill_(NO_ENTRY)
    return slot


def is_lost(slots: Tensor) -> Tensor:
    return has_overflowed(slots) & (entry_field(slots) == NO_ENTRY)


def decode(slots: Tensor, pool: "OverflowPool") -> tuple[Tensor, Tensor]:
    """The keys and the values of [count, slot bytes]."""
    head_size = pool.head_size
    low_bytes, nibbles, header = slots.split((2 * head_size, head_size, HEADER_BYTES), dim=1)
    escapes = header.view(torch.int16)[:, 1:].int()
    escapes[has_overflowed(slots)] = 0
    numbers = (escapes >> 4) % (2 * head_size)
    patches = escapes.new_zeros((len(slots), 2 * head_size))
    patches.scatter_add_(1, numbers.long(), escapes & 15)
    entries = named_entries(slots, pool.capacity)
    is_in_pool = entries != NO_ENTRY
    patches[is_in_pool] = _unpack_nibbles(pool.entries.patches[entries[is_in_pool]])

    patches = _from_nibble_order(patches)
    nibbles = _from_nibble_order(_unpack_nibbles(nibbles))
    each_base = (header[:, :2] & 127).repeat_interleave(head_size, dim=1)
    high_bytes = (nibbles & 8) << 4 | (each_base + (nibbles & 7)) ^ patches << 3
    bits = _from_byte_order(high_bytes << 8 | low_bytes).to(torch.int16)
    keys, values = bits.view(torch.bfloat16).chunk(2, dim=1)
    return keys, values
