"""What the tile choice and the routes need to know of a device."""

import functools
from typing import Any

import torch

from kernel_routes import envs, tiles
from kernel_routes.cuda import dry_run
from kernel_routes.errors import ConfigError
from kernel_routes.tiles import Gpu


def real_gpu(index: int) -> Gpu:
    """The GPU that kernels are compiled for."""
    properties: Any = torch.cuda.get_device_properties(index)
    return Gpu(
        arch=10 * properties.major + properties.minor,
        multiprocessors=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
    )


@functools.cache
def gpu(index: int) -> Gpu:
    """The GPU that routes, kernels and tiles are chosen for, which may be a forced one."""
    if index in dry_run.BY_INDEX:
        return dry_run.BY_INDEX[index].gpu
    real = real_gpu(index)
    forced = envs.FORCE_ARCH.get()
    if forced is None:
        return real
    if real.arch < 80:
        raise ConfigError(f"{envs.FORCE_ARCH.name} needs sm_80 or later, not sm_{real.arch}.")
    shared_bytes = min(real.shared_bytes, tiles.TABLE[forced].example.shared_bytes)
    return Gpu(forced, real.multiprocessors, shared_bytes)


def index_of(tensor: torch.Tensor) -> int | None:
    """The index of the GPU whose kernels serve this tensor, or None for the CPU path."""
    if tensor.is_cuda:
        return tensor.get_device()
    return dry_run.CURRENT_INDEX.get() if tensor.is_meta else None


def arch_name(device: torch.device) -> str:
    """`sm_90` for an NVIDIA GPU, and otherwise the kind of device: `cpu`, `rocm`, `xpu`."""
    if device.type != "cuda":
        return device.type
    if torch.version.hip:
        return "rocm"
    index = torch.cuda.current_device() if device.index is None else device.index
    return f"sm_{gpu(index).arch}"
