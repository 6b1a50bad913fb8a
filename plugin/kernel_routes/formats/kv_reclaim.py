"""Frees pool entries whose slots were overwritten, and lists the host's free entries for reuse."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_void_p

import torch
from torch import Tensor, UntypedStorage

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats import kv_cache
from kernel_routes.formats.kv_entries import Entries, Field

_THREADS = 128
_BLOCKS = 1024
_MAX_SPANS = 128


class _Span(ctypes.Structure):
    _fields_ = (("first_slot", c_void_p), ("last_slot", c_void_p))


class _Arguments(ctypes.Structure):
    _fields_ = (("pool", c_void_p), ("spans", _Span * _MAX_SPANS), ("span_count", c_int))


def kernel_spec(head_size: int) -> KernelSpec:
    return KernelSpec("kv_reclaim", (("HEAD_SIZE", head_size), ("THREADS", _THREADS)), _THREADS, 0)


def _launch(device: int, entries: Entries, storages: Sequence[UntypedStorage]) -> None:
    slot_bytes = kv_cache.slot_bytes(entries.head_size)
    arguments = _Arguments(entries.state.data_ptr(), span_count=len(storages))
    for i, storage in enumerate(storages):
        first_slot = storage.data_ptr()
        arguments.spans[i] = _Span(first_slot, first_slot + storage.nbytes() - slot_bytes)
    entries.state[Field.HOST_FREE : Field.HOST_RELEASED + 1].zero_()
    blocks = min(_BLOCKS, entries.capacity // _THREADS + 1)
    launch.prepare(kernel_spec(entries.head_size), device, (blocks, 1), arguments)()


def _orphans_on_cpu(entries: Entries, storage: UntypedStorage) -> Tensor:
    memory = entries.state.new_empty(0, dtype=torch.uint8).set_(storage)
    slots_by_offset = memory.unfold(0, kv_cache.slot_bytes(entries.head_size), 1)
    offsets = torch.cat([part.owners for part in entries.parts]) - storage.data_ptr()
    taken = torch.nonzero((offsets >= 0) & (offsets < len(slots_by_offset))).flatten()
    named = kv_cache.named_entries(slots_by_offset[offsets[taken]], entries.capacity)
    return taken[named != taken]


def reclaim(entries: Entries, storages: Sequence[UntypedStorage]) -> None:
    """It reads no slot outside these storages, and leaves the entries of such slots taken."""
    device = devices.index_of(entries.state)
    if device is None:
        for storage in storages:
            entries.release(_orphans_on_cpu(entries, storage))
        entries.rebuild_stack()
        return
    for first in range(0, max(len(storages), 1), _MAX_SPANS):
        _launch(device, entries, storages[first : first + _MAX_SPANS])
