"""The packed KV cache's kernels on the CPU. Only the numbers of pool entries may differ."""

import torch
from torch import Tensor

from kernel_routes.formats import kv_cache
from kernel_routes.formats.kv_cache import PackedKVCache
from kernel_routes.formats.kv_entries import NO_ENTRY, Entries


def _slot_offsets(slots: Tensor, pages: Tensor, tokens: Tensor) -> Tensor:
    """In bytes from the cache's start, for each head of each of those tokens."""
    page_stride, head_stride, token_stride, _ = slots.stride()
    heads = torch.arange(slots.shape[1], device=slots.device)
    return ((pages * page_stride + tokens * token_stride)[:, None] + heads * head_stride).flatten()


def _page_offsets(slots: Tensor, pages: Tensor) -> Tensor:
    page_size = slots.shape[2]
    tokens = torch.arange(page_size, device=slots.device).repeat(len(pages))
    return _slot_offsets(slots, pages.repeat_interleave(page_size), tokens)


def _last_slot_offset(slots: Tensor) -> int:
    return sum((slots.shape[i] - 1) * slots.stride(i) for i in range(3))


def _slots_by_offset(slots: Tensor) -> Tensor:
    """A view whose row i is the slot at offset i."""
    return slots.as_strided((_last_slot_offset(slots) + 1, slots.shape[3]), (1, 1))


def _reassign(pool: Entries, old_slots: Tensor, addresses: Tensor, needs_entry: Tensor) -> Tensor:
    """Each slot's entry from now on, or NO_ENTRY."""
    entries = kv_cache.named_entries(old_slots, pool.capacity)
    is_named = entries != NO_ENTRY
    is_owned = torch.zeros_like(is_named)
    is_owned[is_named] = pool.owners[entries[is_named]] == addresses[is_named]
    pool.release(entries[is_owned & ~needs_entry].unique())
    is_new = needs_entry & ~is_owned
    entries[is_new] = pool.allocate(addresses[is_new])
    return entries.where(needs_entry, NO_ENTRY)


def _store(cache: PackedKVCache, offsets: Tensor, encoded: kv_cache.Encoded) -> None:
    pool = cache.pool.entries
    rows = _slots_by_offset(cache.slots)
    # The copy of a lost slot is lost too, as it is.
    needs_entry = kv_cache.has_overflowed(encoded.slots) & ~kv_cache.is_lost(encoded.slots)
    entries = _reassign(pool, rows[offsets], cache.slots.data_ptr() + offsets, needs_entry)
    is_placed = entries != NO_ENTRY
    pool.patches[entries[is_placed]] = encoded.patches[is_placed]
    kv_cache.entry_field(encoded.slots)[is_placed] = entries[is_placed].int()
    encoded.slots[needs_entry & ~is_placed] = kv_cache.lost_slot(cache.head_size, pool.lost_byte)
    rows[offsets] = encoded.slots


def _is_below(numbers: Tensor, limit: int) -> Tensor:
    return (numbers >= 0) & (numbers < limit)


def write(
    cache: PackedKVCache, keys: Tensor, values: Tensor, slot_mapping: Tensor, padding_slot: int
) -> None:
    pages, _, page_size, _ = cache.slots.shape
    is_real = _is_below(slot_mapping, pages * page_size) & (slot_mapping != padding_slot)
    numbers = slot_mapping[is_real]
    offsets = _slot_offsets(cache.slots, numbers // page_size, numbers % page_size)
    encoded = kv_cache.encode(keys[is_real].flatten(0, 1), values[is_real].flatten(0, 1))
    _store(cache, offsets, encoded)


def copy(cache: PackedKVCache, sources: Tensor | None, destinations: Tensor) -> None:
    is_real = _is_below(destinations, len(cache.slots))
    if sources is not None:
        is_real &= _is_below(sources, len(cache.slots)) & (sources != destinations)
    offsets = _page_offsets(cache.slots, destinations[is_real])
    if sources is None:
        slots = cache.slots.new_zeros((len(offsets), cache.slots.shape[3]))
    else:
        slots = _slots_by_offset(cache.slots)[_page_offsets(cache.slots, sources[is_real])]
    entries = kv_cache.named_entries(slots, cache.pool.capacity)
    is_named = entries != NO_ENTRY
    patches = slots.new_zeros((len(slots), cache.head_size))
    patches[is_named] = cache.pool.entries.patches[entries[is_named]]
    _store(cache, offsets, kv_cache.Encoded(slots, patches))
