"""The launcher of csrc/formats/kv_unpack.cu, and the same on the CPU."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_int64, c_uint32

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.kv_cache import KVCache, PackedKVCache, decode
from kernel_routes.kernels.formats.kv_cache import PagedCache, paged_cache
from kernel_routes.kernels.operands import pointers
from kernel_routes.tiles import ceil_div

_THREADS = 128
_THREAD_VALUES = 8


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("cache", PagedCache),
        *pointers("plain_values", "pool", "block_table", "lengths", "key_starts", "keys", "values"),
        ("table_stride", c_int64),
        ("table_width", c_uint32),
        ("sequences", c_int),
        ("rows", c_int),
    )


def kernel_spec(head_size: int, *, packed: bool) -> KernelSpec:
    macros = ("HEAD_SIZE", head_size), ("PACKED", packed), ("THREADS", _THREADS)
    return KernelSpec("kv_unpack", macros, _THREADS, 0)


def prepare(device: int, cache: KVCache, block_table: Tensor, rows: int) -> Callable[..., None]:
    """The result takes the arguments of `on_cpu`."""
    packed = isinstance(cache, PackedKVCache)
    arguments = _Arguments(
        cache=paged_cache(cache.tensors[0]),
        table_stride=block_table.stride(0),
        table_width=block_table.shape[1],
        sequences=len(block_table),
        rows=rows,
    )
    block_rows = _THREADS * _THREAD_VALUES // (2 * cache.head_size)
    grid = ceil_div(rows, block_rows), cache.tensors[0].shape[1]
    cache_fields = "cache.data", "pool" if packed else "plain_values"
    fields = *cache_fields, "block_table", "lengths", "key_starts", "keys", "values"
    spec = kernel_spec(cache.head_size, packed=packed)
    run = launch.prepare(spec, device, grid, arguments, *fields)

    def unpack(cache: KVCache, *others: Tensor) -> None:
        second = cache.pool.state if isinstance(cache, PackedKVCache) else cache.values
        run(*map(Tensor.data_ptr, (cache.tensors[0], second, *others)))

    return unpack


def read_tokens(cache: KVCache, pages: Tensor, begin: int, end: int) -> tuple[Tensor, Tensor]:
    """One sequence's keys and values, as [tokens, KV heads, head size], on the CPU."""
    page_count, heads, page_size, _ = cache.tensors[0].shape
    positions = torch.arange(begin, end, device=pages.device)
    columns = positions // page_size
    is_in_table = (columns >= 0) & (columns < len(pages))
    numbers = pages[columns * is_in_table]
    exists = is_in_table & (numbers >= 0) & (numbers < page_count)
    found = [tensor[numbers * exists, :, positions % page_size] for tensor in cache.tensors]
    for tensor in found:
        tensor[~exists] = 0
    if isinstance(cache, PackedKVCache):
        found = list(decode(found[0].flatten(0, 1), cache.pool))
    keys, values = (tensor.view(len(positions), heads, cache.head_size) for tensor in found)
    return keys, values


def on_cpu(
    cache: KVCache,
    block_table: Tensor,
    lengths: Tensor,
    key_starts: Tensor,
    keys: Tensor,
    values: Tensor,
) -> None:
    keys.zero_()
    values.zero_()
    starts = key_starts.tolist()
    for sequence, length in enumerate(lengths.tolist()):
        start, end = starts[sequence : sequence + 2]
        first_token = length - (end - start)
        rows = len(keys[start:end])
        found = read_tokens(cache, block_table[sequence], first_token, first_token + rows)
        keys[start:end], values[start:end] = found
