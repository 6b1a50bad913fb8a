"""Pinned host memory that kernels read and write at its own address.

It comes from the driver, since torch's allocator rounds up to a power of two and gives none back.
"""

import ctypes
import weakref

import torch
from torch import Tensor

from kernel_routes.cuda import bindings
from kernel_routes.cuda.launch import in_context


def _free(device: int, address: int) -> None:
    driver = bindings.load("driver")
    with in_context(device):
        driver.cuCtxSynchronize()  # A kernel may still be using it.
        driver.cuMemFreeHost(address)


def allocate(device: int, nbytes: int) -> Tensor | None:
    """Uninitialised bytes, or None if the driver cannot pin that many more."""
    driver = bindings.load("driver")
    with in_context(device):
        result = driver.cuMemHostAlloc(nbytes, driver.CU_MEMHOSTALLOC_DEVICEMAP)
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return None
    address = int(bindings.checked(result))
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    finalizer = weakref.finalize(memory, _free, device, address)
    finalizer.atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)
