"""The packed KV cache's kernels on the CPU. Only the numbers of pool entries may differ."""

import torch
from torch import Tensor

from kernel_routes.formats import kv_cache
from kernel_routes.formats.kv_cache import NO_ENTRY, OverflowPool, PackedKVCache, PoolField


def _slot_offsets(slots: Tensor, pages: Tensor, tokens: Tensor) -> Tensor:
    """In bytes from the cache's start, for each head of each of those tokens."""
    page_stride, head_stride, token_stride, _ = slots.stride()
    heads = torch.arange(slots.shape[1], device=slots.device)
    return ((pages * page_stride + tokens * token_stride)[:, None] + heads * head_stride).flatten()


def _page_offsets(slots: Tensor, pages: Tensor) -> Tensor:
    page_size = slots.shape[2]
    tokens = torch.arange(page_size, device=slots.device).repeat(len(pages))
    return _slot_offsets(slots, pages.repeat_interleave(page_size), tokens)


def last_slot_offset(slots: Tensor) -> int:
    return sum((slots.shape[i] - 1) * slots.stride(i) for i in range(3))


def _slots_by_offset(slots: Tensor) -> Tensor:
    """A view whose row i is the slot at offset i."""
    return slots.as_strided((last_slot_offset(slots) + 1, slots.shape[3]), (1, 1))


def _release(pool: OverflowPool, entries: Tensor) -> None:
    cells = pool.state[PoolField.TAIL] + torch.arange(len(entries), device=entries.device)
    pool.queue[cells % pool.capacity] = entries.int()
    pool.owners[entries] = 0
    pool.state[PoolField.TAIL] += len(entries)
    pool.state[PoolField.FREE_ENTRIES] += len(entries)


def _allocate(pool: OverflowPool, owners: Tensor) -> Tensor:
    """Entries for as many of the first owners as there is room for."""
    count = min(len(owners), pool.free_entries())
    cells = (pool.state[PoolField.HEAD] + torch.arange(count, device=owners.device)) % pool.capacity
    entries = pool.queue[cells].long()
    pool.queue[cells] = NO_ENTRY
    pool.owners[entries] = owners[:count]
    pool.state[PoolField.HEAD] += count
    pool.state[PoolField.FREE_ENTRIES] -= count
    pool.state[PoolField.LOST_SLOTS] += len(owners) - count
    return entries


def _store(cache: PackedKVCache, offsets: Tensor, encoded: kv_cache.Encoded) -> None:
    pool = cache.pool
    rows = _slots_by_offset(cache.slots)
    addresses = cache.slots.data_ptr() + offsets
    old_entries = kv_cache.named_entries(rows[offsets], pool)
    is_named = old_entries != NO_ENTRY
    is_owned = pool.owners[old_entries[is_named]] == addresses[is_named]
    _release(pool, old_entries[is_named][is_owned].unique())

    overflowing = torch.nonzero(kv_cache.has_overflowed(encoded.slots)).flatten()
    entries = _allocate(pool, addresses[overflowing])
    placed, lost = overflowing[: len(entries)], overflowing[len(entries) :]
    pool.patches[entries] = encoded.patches[placed]
    kv_cache.entry_field(encoded.slots)[placed] = entries.int()
    encoded.slots[lost] = kv_cache.lost_slot(cache.head_size)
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


def unpack(
    cache: PackedKVCache, pages: Tensor, first_token: int, keys: Tensor, values: Tensor
) -> None:
    page_count, _, page_size, _ = cache.slots.shape
    positions = torch.arange(first_token, first_token + len(keys), device=pages.device)
    numbers = pages[positions // page_size]
    exists = _is_below(numbers, page_count)
    slots = cache.slots[numbers * exists, :, positions % page_size]
    slots[~exists] = 0
    decoded = kv_cache.decode(slots.flatten(0, 1), cache.pool)
    for out, found in zip((keys, values), decoded, strict=True):
        out.copy_(found.view(out.shape))


def copy(cache: PackedKVCache, sources: Tensor | None, destinations: Tensor) -> None:
    is_real = _is_below(destinations, len(cache.slots))
    if sources is not None:
        is_real &= _is_below(sources, len(cache.slots)) & (sources != destinations)
    offsets = _page_offsets(cache.slots, destinations[is_real])
    if sources is None:
        slots = cache.slots.new_zeros((len(offsets), cache.slots.shape[3]))
    else:
        slots = _slots_by_offset(cache.slots)[_page_offsets(cache.slots, sources[is_real])]
    entries = kv_cache.named_entries(slots, cache.pool)
    is_named = entries != NO_ENTRY
    patches = slots.new_zeros((len(slots), cache.head_size))
    patches[is_named] = cache.pool.patches[entries[is_named]]
    _store(cache, offsets, kv_cache.Encoded(slots, patches))


def reclaim(cache: PackedKVCache) -> None:
    rows = _slots_by_offset(cache.slots)
    offsets = cache.pool.owners - cache.slots.data_ptr()
    entries = torch.nonzero(_is_below(offsets, len(rows))).flatten()
    is_orphan = kv_cache.named_entries(rows[offsets[entries]], cache.pool) != entries
    _release(cache.pool, entries[is_orphan])
