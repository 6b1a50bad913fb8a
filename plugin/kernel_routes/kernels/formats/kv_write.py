"""csrc/formats/kv_write.cu, and the operands of every kernel that includes kv_writer.cuh."""

import ctypes
from collections.abc import Callable
from ctypes import c_int64, c_uint32, c_void_p

from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.kv_cache import KVCache, PackedKVCache, PlainKVCache
from kernel_routes.kernels.formats import kv_cache_cpu
from kernel_routes.kernels.formats.kv_cache import PagedCache, paged_cache
from kernel_routes.kernels.operands import pointers
from kernel_routes.kernels.rows import CHUNK_VALUES
from kernel_routes.tiles import ceil_div

THREADS = 128
DESTINATION_FIELDS = tuple(
    f"destination.{name}" for name in ("cache.data", "plain_values", "pool", "slot_mapping")
)


class Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("token_stride", c_int64), ("head_stride", c_int64))


class Destination(ctypes.Structure):
    _fields_ = (
        ("cache", PagedCache),
        *pointers("plain_values", "pool", "slot_mapping"),
        ("padding_slot", c_int64),
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("destination", Destination),
        ("keys", Heads),
        ("values", Heads),
        ("tokens", c_uint32),
    )


def heads(x: Tensor) -> Heads:
    return Heads(None, *x.stride()[:2])


def destination(cache: KVCache, padding_slot: int) -> Destination:
    return Destination(paged_cache(cache.tensors[0]), padding_slot=padding_slot)


def destination_addresses(cache: KVCache, slot_mapping: Tensor) -> tuple[int, int, int, int]:
    """One for each of DESTINATION_FIELDS."""
    if isinstance(cache, PackedKVCache):
        return cache.slots.data_ptr(), 0, cache.pool.state.data_ptr(), slot_mapping.data_ptr()
    return cache.keys.data_ptr(), cache.values.data_ptr(), 0, slot_mapping.data_ptr()


def blocks_for(groups: int, head_size: int) -> int:
    """A group of lanes has one for each chunk of a head."""
    return ceil_div(groups * head_size // CHUNK_VALUES, THREADS)


def kernel_spec(head_size: int, *, packed: bool = True) -> KernelSpec:
    macros = ("HEAD_SIZE", head_size), ("THREADS", THREADS), ("PACKED", packed)
    return KernelSpec("kv_write", macros, THREADS, 0)


def _write_plain_on_cpu(
    cache: PlainKVCache, keys: Tensor, values: Tensor, slot_mapping: Tensor, padding_slot: int
) -> None:
    pages, _, page_size, _ = cache.keys.shape
    is_inside = (slot_mapping >= 0) & (slot_mapping < pages * page_size)
    is_real = is_inside & (slot_mapping != padding_slot)
    numbers = slot_mapping[is_real]
    for stored, new in zip(cache.tensors, (keys, values), strict=True):
        stored[numbers // page_size, :, numbers % page_size] = new[is_real]


def prepare(
    device: int | None, cache: KVCache, keys: Tensor, values: Tensor, padding_slot: int
) -> Callable[..., None]:
    """The result takes the arguments of `write_kv_cache`."""
    packed = isinstance(cache, PackedKVCache)
    if device is None:
        return kv_cache_cpu.write if packed else _write_plain_on_cpu
    tokens, kv_heads, head_size = keys.shape
    arguments = _Arguments(destination(cache, padding_slot), heads(keys), heads(values), tokens)
    grid = blocks_for(tokens * kv_heads, head_size), 1
    fields = *DESTINATION_FIELDS, "keys.data", "values.data"
    run = launch.prepare(kernel_spec(head_size, packed=packed), device, grid, arguments, *fields)

    def write(cache: KVCache, keys: Tensor, values: Tensor, slot_mapping: Tensor, _: int) -> None:
        run(*destination_addresses(cache, slot_mapping), keys.data_ptr(), values.data_ptr())

    return write
