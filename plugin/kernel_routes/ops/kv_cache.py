"""Writes, unpacks, copies and zeroes a packed KV cache. None of these waits for the device.

Call `OverflowPool.reserve` before each write or copy. A slot that finds the pool full reads as NaN,
and `OverflowPool.check` then raises.

Pool entries are owned by address, so these ops are not for torch.compile to trace: it may clone
what an op mutates. Call them from inside an opaque op, as the engines call their attention.
"""

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats.kv_cache import KVCache, PackedKVCache, check_aligned
from kernel_routes.kernels.formats import kv_cache as kernels
from kernel_routes.kernels.formats import kv_cache_cpu, kv_unpack, kv_write
from kernel_routes.ops import library


def check_indices(name: str, indices: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if indices.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {indices.dtype}.")
    if indices.ndim != 1 or not indices.is_contiguous() or indices.device != device:
        raise ValueError(f"{name} must be a contiguous vector on {device}.")


def check_heads(
    name: str,
    x: Tensor,
    shape: tuple[int, int, int],
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    if x.dtype != dtype:
        raise TypeError(f"{name} must be {str(dtype).removeprefix('torch.')}, not {x.dtype}.")
    if x.shape != shape or x.device != device:
        raise ValueError(
            f"{name} must be [tokens, heads, head size] = {list(shape)} on {device}, "
            f"not {list(x.shape)} on {x.device}."
        )
    check_aligned(name, x)


def _check_keys_and_values(cache: KVCache, keys: Tensor, values: Tensor, tokens: int) -> None:
    stored = cache.tensors[0]
    shape = tokens, stored.shape[1], cache.head_size
    check_heads("keys", keys, shape, stored.device, cache.dtype)
    check_heads("values", values, shape, stored.device, cache.dtype)


def check_write(cache: KVCache, keys: Tensor, values: Tensor, slot_mapping: Tensor) -> None:
    check_indices("slot_mapping", slot_mapping, torch.int64, cache.tensors[0].device)
    _check_keys_and_values(cache, keys, values, len(slot_mapping))


def _plan_write(
    cache: KVCache, keys: Tensor, values: Tensor, slot_mapping: Tensor, padding_slot: int
) -> library.Run:
    check_write(cache, keys, values, slot_mapping)
    if len(slot_mapping) == 0:
        return lambda *_: None
    return kv_write.prepare(devices.index_of(keys), cache, keys, values, padding_slot)


def write_kv_cache(
    cache: KVCache, keys: Tensor, values: Tensor, slot_mapping: Tensor, padding_slot: int = -1
) -> None:
    """Token i goes to slot `slot_mapping[i]`, which is page * page size + place in the page.

    Keys and values are [tokens, KV heads, head size]. Tokens of `padding_slot`, or of a slot
    outside the cache, are skipped. The other slots must all differ. The cache may be plain.
    """
    arguments = cache, keys, values, slot_mapping, padding_slot
    operands = cache.tensors[0], *arguments
    write = library.find_plan(write_kv_cache, operands, _plan_write, arguments, is_eager=False)
    assert write is not None
    write(*arguments)


def _plan_unpack(
    cache: KVCache,
    block_table: Tensor,
    lengths: Tensor,
    key_starts: Tensor,
    keys: Tensor,
    values: Tensor,
) -> library.Run:
    like = cache.tensors[0]
    check_indices("lengths", lengths, torch.int32, like.device)
    check_indices("key_starts", key_starts, torch.int32, like.device)
    if block_table.ndim != 2 or not 0 < len(lengths) == len(block_table) == len(key_starts) - 1:
        raise ValueError(
            "Each sequence needs a row of block_table, a length and a key start, and key_starts "
            f"ends with the total. Their shapes are {list(block_table.shape)}, "
            f"{list(lengths.shape)} and {list(key_starts.shape)}."
        )
    check_indices("A row of block_table", block_table[0], torch.int32, like.device)
    shape = len(keys), like.shape[1], cache.head_size
    check_heads("keys", keys, shape, like.device, cache.dtype)
    check_heads("values", values, shape, like.device, cache.dtype)
    if not (keys.is_contiguous() and values.is_contiguous()):
        raise ValueError("The keys and values to fill must be contiguous.")
    if len(keys) == 0:
        return lambda *_: None
    device = devices.index_of(like)
    if device is None:
        return kv_unpack.on_cpu
    return kv_unpack.prepare(device, cache, block_table, len(keys))


def unpack_kv_cache(
    cache: KVCache,
    block_table: Tensor,
    lengths: Tensor,
    key_starts: Tensor,
    keys: Tensor,
    values: Tensor,
) -> None:
    """Fills dense keys and values, each [rows, KV heads, head size], from either kind of cache.

    Sequence i has rows `key_starts[i]` to `key_starts[i + 1]`. They get the last of its
    `lengths[i]` cached tokens. Other rows, and tokens that have no page, get zeros.
    """
    arguments = cache, block_table, lengths, key_starts, keys, values
    operands = cache.tensors, *arguments
    unpack = library.find_plan(unpack_kv_cache, operands, _plan_unpack, arguments, is_eager=False)
    assert unpack is not None
    unpack(*arguments)


def _copy_or_zero(cache: PackedKVCache, sources: Tensor | None, destinations: Tensor) -> None:
    if len(destinations) == 0:
        return
    device = devices.index_of(cache.slots)
    copy = kv_cache_cpu.copy
    if device is not None:
        copy = kernels.prepare_copy(device, cache, len(destinations))
    copy(cache, sources, destinations)


def copy_kv_pages(cache: PackedKVCache, sources: Tensor, destinations: Tensor) -> None:
    """Copies get pool entries of their own, and the destinations' old entries are freed.

    Destinations must all differ, and none may be another pair's source. A pair is skipped if its
    pages are the same, or if either is outside the cache.
    """
    check_indices("sources", sources, torch.int64, cache.slots.device)
    check_indices("destinations", destinations, torch.int64, cache.slots.device)
    if len(sources) != len(destinations):
        raise ValueError(f"There are {len(sources)} sources for {len(destinations)} destinations.")
    _copy_or_zero(cache, sources, destinations)


def zero_kv_pages(cache: PackedKVCache, pages: Tensor) -> None:
    """Also frees their pool entries."""
    check_indices("pages", pages, torch.int64, cache.slots.device)
    _copy_or_zero(cache, None, pages)
