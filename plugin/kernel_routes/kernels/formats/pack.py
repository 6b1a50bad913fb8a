"""csrc/formats/pack.cu: a format's survey and encode, by a kernel where there is one."""

import ctypes
from ctypes import c_int, c_uint64

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.packed import PackedWeight, choose_base, layout_of
from kernel_routes.formats.stored import StoredWeight, Survey
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import operands
from kernel_routes.tiles import ceil_div

PASSES = range(3)
_COUNT, _WRITE_TILES, _WRITE_PATCHES = PASSES
_WARPS = 8
_COUNTERS = 256  # Atomics on one counter would set the pace for pruned weights.


class Arguments(ctypes.Structure):
    _fields_ = (
        *operands.pointers("weight", "tiles", "index", "patches", "count"),
        ("base", c_uint64),
        *((name, c_int) for name in ("rows", "columns", "tile_count")),
    )


def kernel_spec(which: int, *, aligned: bool) -> KernelSpec:
    macros = operands.reader_of(PackedWeight)[0]
    macros |= {"PASS": which, "ALIGNED": aligned, "WARPS": _WARPS, "COUNTERS": _COUNTERS}
    return KernelSpec("pack", tuple(macros.items()), _WARPS * LANES, 0)


def _device_for(kind: type[StoredWeight], weight: Tensor) -> int | None:
    is_served = kind is PackedWeight and weight.dtype == torch.bfloat16 and weight.is_contiguous()
    return devices.index_of(weight) if is_served else None


def _run(device: int, which: int, weight: Tensor, base: int, **targets: Tensor) -> None:
    *_, rows, columns = weight.shape
    tiles = layout_of(*weight.shape).tiles
    addresses = {name: t.data_ptr() for name, t in {"weight": weight, **targets}.items()}
    arguments = Arguments(base=base, rows=rows, columns=columns, tile_count=tiles, **addresses)
    spec = kernel_spec(which, aligned=columns % 2 == 0 and weight.data_ptr() % 4 == 0)
    launch.load_kernel(spec, device).launch((ceil_div(tiles, _WARPS), 1), arguments)


def survey(kind: type[StoredWeight], weight: Tensor) -> Survey:
    device = _device_for(kind, weight)
    if device is None:
        return kind.survey(weight)
    base = choose_base(weight)
    counts = weight.new_zeros(_COUNTERS, dtype=torch.int32)
    _run(device, _COUNT, weight, base, count=counts)
    count = int(counts.sum())
    return Survey(layout_of(*weight.shape).nbytes(count), base=base, patch_count=count)


def encode(stored: StoredWeight, weight: Tensor, found: Survey) -> None:
    device = _device_for(type(stored), weight)
    if device is None:
        stored.encode(weight, found)
        return
    assert isinstance(stored, PackedWeight)
    tiles, index, patches = stored.sections()
    _run(device, _WRITE_TILES, weight, found.base, tiles=tiles, index=index)
    # Each tile's count of patches becomes the place of its first.
    index[:, 1] = index[:, 1].cumsum(0, dtype=torch.int32) - index[:, 1]
    _run(device, _WRITE_PATCHES, weight, found.base, index=index, patches=patches)
