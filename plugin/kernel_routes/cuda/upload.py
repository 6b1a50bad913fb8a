"""Copies a checkpoint's tensor to the GPU on several cores, which wins back what packing costs.

The driver stages pageable memory on one core, at a fraction of the bus's speed.
"""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor, wait

import torch
from torch import Tensor

_THREADS = 4
_CHUNK_BYTES = 4 << 20


@functools.cache
def _threads(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_THREADS, "kernel-routes-upload")


def _can_stage(target: Tensor, source: Tensor) -> bool:
    return (
        type(source) is Tensor
        and (source.is_cpu and target.is_cuda and source.nbytes > _CHUNK_BYTES)
        and (source.shape, source.dtype) == (target.shape, target.dtype)
        and (source.is_contiguous() and target.is_contiguous() and not source.is_pinned())
        and not torch.cuda.is_current_stream_capturing()
    )


def copy(target: Tensor, source: Tensor) -> Tensor:
    """As `target.copy_(source)`, for a target that autograd does not follow."""
    if not _can_stage(target, source):
        return target.copy_(source)
    stream = torch.cuda.current_stream(target.device)
    address = source.data_ptr()
    chunks = target.view(-1).view(torch.uint8).split(_CHUNK_BYTES)

    def send(first: int) -> None:
        with torch.cuda.device(target.device), torch.cuda.stream(stream), torch.inference_mode():
            for i in range(first, len(chunks), _THREADS):
                size = chunks[i].nbytes
                # Torch's cache of pinned blocks reuses one only when its transfer has ended.
                pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
                # Torch's own copy would start a team of threads under each of these.
                ctypes.memmove(pinned.data_ptr(), address + i * _CHUNK_BYTES, size)
                chunks[i].copy_(pinned, non_blocking=True)

    sends = [_threads(os.getpid()).submit(send, first) for first in range(_THREADS)]
    for each in wait(sends).done:  # None may outlive the source, even if another fails.
        each.result()
    stream.synchronize()
    return target
