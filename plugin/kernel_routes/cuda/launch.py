"""Loads a compiled kernel on a device and launches it on torch's current stream."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from kernel_routes.cuda import bindings, dry_run
from kernel_routes.cuda.bindings import checked
from kernel_routes.cuda.compiler import KernelSpec, cached_cubin
from kernel_routes.cuda.device import gpu, real_gpu
from kernel_routes.tiles import HOPPER

Encode = Callable[[int], bytes]  # From an address to the bytes of a descriptor.
_MOST_GRID_ROWS = 65535


class _PrimaryContext:
    """Makes a device's context current: the calling thread may be on another, or on none yet."""

    def __init__(self, device_index: int) -> None:
        self._driver = driver = bindings.load("driver")
        device = checked(driver.cuDeviceGet(device_index))
        self.context = checked(driver.cuDevicePrimaryCtxRetain(device))

    def __enter__(self) -> None:
        checked(self._driver.cuCtxPushCurrent(self.context))

    def __exit__(self, *_: object) -> None:
        self._driver.cuCtxPopCurrent()


in_context = functools.cache(_PrimaryContext)


class Kernel:
    """A kernel that takes one struct, and waits for its predecessor itself (see ptx.cuh)."""

    def __init__(self, spec: KernelSpec, device_index: int) -> None:
        self._spec = spec
        self._device_index = device_index
        if device_index in dry_run.BY_INDEX:
            dry_run.BY_INDEX[device_index].kernels.add(spec)
            return
        self._driver = driver = bindings.load("driver")
        self._context = int(in_context(device_index).context)
        cubin = cached_cubin(spec, real_gpu(device_index).arch)
        with in_context(device_index):
            module = checked(driver.cuModuleLoadData(cubin))
            self._function = checked(driver.cuModuleGetFunction(module, spec.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, limit, spec.shared_bytes))
        # Building a configuration costs more host time than the launch itself.
        self._configuration = functools.lru_cache(maxsize=256)(self._build_configuration)

    def launch(self, grid: tuple[int, int], arguments: Any) -> None:
        """`arguments` is the struct, as a ctypes object."""
        driver = self._driver
        if int(driver.cuCtxGetCurrent()[1]) != self._context:
            with in_context(self._device_index):
                return self.launch(grid, arguments)
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        configuration = self._configuration(grid, stream)
        pointers = ctypes.c_void_p(ctypes.addressof(arguments))
        checked(
            driver.cuLaunchKernelEx(configuration, self._function, ctypes.addressof(pointers), 0)
        )

    def _build_configuration(self, grid: tuple[int, int], stream: int) -> Any:
        driver = self._driver
        configuration = driver.CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = *grid, 1
        configuration.blockDimX = self._spec.threads
        configuration.blockDimY = configuration.blockDimZ = 1
        configuration.sharedMemBytes = self._spec.shared_bytes
        configuration.hStream = driver.CUstream(stream)
        if gpu(self._device_index).arch >= HOPPER:
            overlap = driver.CUlaunchAttribute()
            overlap.id = (
                driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            overlap.value.programmaticStreamSerializationAllowed = 1
            configuration.attrs = [overlap]
            configuration.numAttrs = 1
        return configuration


@functools.cache
def load_kernel(spec: KernelSpec, device_index: int) -> Kernel:
    return Kernel(spec, device_index)


@functools.cache
def _word_index(struct: Any, field: str) -> int:
    """Which 8-byte word of the struct holds a nested field, such as "projections.0.out"."""
    offset = 0
    member = struct
    for name in field.split("."):
        if name.isdecimal():
            member = member._type_
            offset += int(name) * ctypes.sizeof(member)
        else:
            offset += getattr(member, name).offset
            member = dict(member._fields_)[name]
    return offset // 8


def prepare(
    spec: KernelSpec,
    device_index: int,
    grid: tuple[int, int],
    arguments: ctypes.Structure,
    *fields: str,
    **descriptors: Encode,
) -> Callable[..., None]:
    """Returns a launch that lacks only addresses.

    It takes one for each of `fields`, such as "x.data", and then one for each of `descriptors`.
    """
    if grid[1] > _MOST_GRID_ROWS:
        raise ValueError(
            f"This call needs {grid[1]:,} rows of blocks in the {spec.name} kernel, and CUDA's "
            f"limit is {_MOST_GRID_ROWS:,}. Split the batch."
        )
    kernel = load_kernel(spec, device_index)
    struct = type(arguments)
    copy = (ctypes.c_uint64 * (ctypes.sizeof(struct) // 8)).from_buffer_copy
    places = [_word_index(struct, field) for field in fields]
    encoders = []
    for position, (name, encode) in enumerate(descriptors.items(), start=len(fields)):
        member = getattr(struct, name)
        encoders.append((position, slice(member.offset, member.offset + member.size), encode))

    def launch(*addresses: int) -> None:
        words = copy(arguments)
        for place, address in zip(places, addresses):  # noqa: B905, as `strict` slows the call.
            words[place] = address
        if encoders:
            view = memoryview(words).cast("B")
            for position, span, encode in encoders:
                view[span] = encode(addresses[position])
        kernel.launch(grid, words)

    return launch
