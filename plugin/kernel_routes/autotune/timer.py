"""Times GPU work under CUDA graphs, with weights rotated so that none is still in L2."""

import ctypes
import statistics
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.tiles import ceil_div

Call = Callable[[int], object]  # Takes the number of the copy of the weights to use.

_TURNS = 5
_SPACER_CALLS = 256
_MAX_COPIES = 512
READ_ALL = KernelSpec("read_all", (("THREADS", 256), ("LOADS", 8)), 256, 256 * 8 * 16)


class _ReadArguments(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("count", ctypes.c_int64))


def read_all(buffer: Tensor) -> None:
    """Reads the buffer and does nothing else."""
    words = buffer.nbytes // 16
    macros = dict(READ_ALL.macros)
    blocks = ceil_div(words, macros["THREADS"] * macros["LOADS"])
    kernel = load_kernel(READ_ALL, buffer.get_device())
    kernel.launch((blocks, 1), _ReadArguments(buffer.data_ptr(), words))


def copies_past_l2(nbytes: int) -> int:
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return min(_MAX_COPIES, max(2, ceil_div(4 * l2_bytes, nbytes)))


def capture(work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """On the current stream, with none of torch.cuda.graph's syncs. Also gives the result."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        return graph, work()
    finally:
        graph.capture_end()


class Graph:
    def __init__(self, call: Call, copies: int, least_calls: int) -> None:
        self._calls = copies * ceil_div(least_calls, copies)
        self._marks: list[tuple[Any, Any]] = []

        def work() -> None:
            for i in range(self._calls):
                call(i % copies)

        self._graph = capture(work)[0]

    def take_turn(self) -> None:
        """The first replay hides the second's launch, and leaves L2 as this work would."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for mark in (start, end):
            self._graph.replay()
            mark.record()
        self._marks.append((start, end))

    def microseconds(self) -> float:
        spans = (start.elapsed_time(end) for start, end in self._marks)
        return float(1000 * statistics.median(spans) / self._calls)


def time_on_host(calls: Mapping[str, Call]) -> dict[str, float]:
    """Microseconds a call by the wall clock, so that calibration can be tried without a GPU."""
    return {
        name: 1e6 * statistics.median(timeit.repeat(partial(call, 0), number=1, repeat=_TURNS))
        for name, call in calls.items()
    }


def time_all(
    calls: Mapping[str, Call], copies: int, least_calls: int = 32, *, evicts: bool = False
) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds a call, with and without PDL overlap.

    In the first, calls follow each other directly, so a dependent launch overlaps its predecessor.
    In the second, a small ordinary kernel runs between them, as a norm does in a model. That
    spacer's own time is taken off. For operands that have no copies, `evicts` has it read twice
    the size of L2. The calls take turns, since clocks drift under load.
    """
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Earlier graphs' pools, which a capture cannot reclaim.
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = 2 * torch.cuda.get_device_properties().L2_cache_size // 16384 + 1 if evicts else 1
        filler = torch.zeros(rows, 4096, dtype=torch.float32, device="cuda")

        def with_spacer(call: Call) -> Call:
            def call_and_spacer(i: int) -> object:
                result = call(i)
                if evicts:
                    filler.sum(dim=1)
                else:
                    filler.add_(1)
                return result

            return call_and_spacer

        for call in (*calls.values(), with_spacer(lambda _: None)):
            call(0)  # Compiles, and lets cuBLAS take its workspace.
        spacer = Graph(with_spacer(lambda _: None), 1, least_calls if evicts else _SPACER_CALLS)
        overlapped = {name: Graph(call, copies, least_calls) for name, call in calls.items()}
        separated = {n: Graph(with_spacer(call), copies, least_calls) for n, call in calls.items()}
        for _ in range(_TURNS):
            for graph in (spacer, *overlapped.values(), *separated.values()):
                graph.take_turn()
    torch.cuda.synchronize()
    return (
        {name: graph.microseconds() for name, graph in overlapped.items()},
        {name: graph.microseconds() - spacer.microseconds() for name, graph in separated.items()},
    )
