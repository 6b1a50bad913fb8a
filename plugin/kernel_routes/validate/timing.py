"""Times GPU work under CUDA graphs, with weights rotated so that none is still in L2."""

import ctypes
import itertools
import math
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.launch import load_kernel

Call = Callable[[int], object]  # Takes the number of the copy of the weights to use.

_REPLAYS = 7
_MIN_CALLS = 16
_MAX_COPIES = 512
READ_ALL = KernelSpec("read_all", (("THREADS", 256), ("LOADS", 8)), 256, 256 * 8 * 16)


class _ReadArguments(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("count", ctypes.c_int64))


def read_all(buffer: Tensor) -> None:
    """Reads the buffer and does nothing else."""
    words, macros = buffer.nbytes // 16, dict(READ_ALL.macros)
    blocks = math.ceil(words / (macros["THREADS"] * macros["LOADS"]))
    kernel = load_kernel(READ_ALL, buffer.get_device())
    kernel.launch((blocks, 1), _ReadArguments(buffer.data_ptr(), words))


def copies_past_l2(nbytes: int) -> int:
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return min(_MAX_COPIES, max(2, math.ceil(4 * l2_bytes / nbytes)))


def _microseconds(call: Call, copies: int) -> float:
    calls = copies * math.ceil(_MIN_CALLS / copies)
    graph = torch.cuda.CUDAGraph()
    call(0)  # Compiles, and lets cuBLAS take its workspace.
    graph.capture_begin()
    for i in range(calls):
        call(i % copies)
    graph.capture_end()
    graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks))
    return float(1000 * milliseconds / calls)


def time_all(calls: Mapping[str, Call], copies: int) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds a call, chained and spaced.

    Chained calls follow each other directly, so a dependent launch overlaps its predecessor.
    Spaced calls have a small ordinary kernel between them, as a norm is in a model, which
    prevents that; the small kernel's own time is taken off.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        counter = torch.zeros(4096, device="cuda")

        def spaced(call: Call) -> float:
            return _microseconds(lambda i: (call(i), counter.add_(1)), copies)

        spacer = spaced(lambda _: None)
        return (
            {name: _microseconds(call, copies) for name, call in calls.items()},
            {name: spaced(call) - spacer for name, call in calls.items()},
        )
