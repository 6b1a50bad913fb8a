"""Launchers of the packed KV cache's kernels: csrc/formats/kv_*.cu.

Each `prepare` takes the device and an op's arguments, and returns what to call with the arguments.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_int64, c_uint32, c_void_p

from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.kv_cache import PackedKVCache
from kernel_routes.kernels.operands import address_of, pointers
from kernel_routes.tiles import ceil_div

_THREADS = 128
_WARPS = _THREADS // 32


class PagedCache(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("page_stride", "head_stride", "token_stride")),
        *((name, c_uint32) for name in ("pages", "heads", "page_size")),
    )


class _CopyArguments(ctypes.Structure):
    _fields_ = (
        ("cache", PagedCache),
        *pointers("pool", "sources", "destinations"),
        ("count", c_int),
    )


def paged_cache(tensor: Tensor) -> PagedCache:
    strides = [stride * tensor.element_size() for stride in tensor.stride()[:3]]
    return PagedCache(None, *strides, *tensor.shape[:3])


def kernel_spec(name: str, head_size: int) -> KernelSpec:
    macros = ("HEAD_SIZE", head_size), ("THREADS", _THREADS)
    return KernelSpec(name, macros, _THREADS, 0)


def prepare_copy(device: int, cache: PackedKVCache, count: int) -> Callable[..., None]:
    _, heads, page_size, _ = cache.slots.shape
    arguments = _CopyArguments(paged_cache(cache.slots), count=count)
    grid = ceil_div(count * page_size, _WARPS), heads
    fields = "cache.data", "pool", "sources", "destinations"
    run = launch.prepare(kernel_spec("kv_copy", cache.head_size), device, grid, arguments, *fields)

    def copy(cache: PackedKVCache, sources: Tensor | None, destinations: Tensor) -> None:
        run(*map(address_of, (cache.slots, cache.pool.state, sources, destinations)))

    return copy
