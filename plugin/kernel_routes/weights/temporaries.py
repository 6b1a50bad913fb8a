"""Keeps unpacked copies out of the engines' memory pools, and in order across streams."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from kernel_routes.cuda.stream_order import StreamOrder

T = TypeVar("T")
_streams = StreamOrder()


@functools.cache
def _other_thread(process_id: int) -> ThreadPoolExecutor:
    """It is kept, since a thread's first CUDA call costs more than packing a layer."""
    return ThreadPoolExecutor(1, "kernel-routes")


def join_streams(device: torch.device) -> None:
    """Weight transfers write from several streams, so each waits for the one before it."""
    if device.type == "cuda":
        _streams.wait_for_previous(device)


def outside_pools(device: torch.device, work: Callable[[], T]) -> T:
    """Engines load into a pool that never gives temporaries back. It takes one thread's only."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        with torch.inference_mode(False), torch.no_grad():
            return work()
    join_streams(device)
    stream = torch.cuda.current_stream(device)

    def on_this_stream() -> T:
        with torch.cuda.device(device), torch.cuda.stream(stream), torch.no_grad():
            return work()

    return _other_thread(os.getpid()).submit(on_this_stream).result()
