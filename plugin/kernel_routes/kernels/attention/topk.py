"""csrc/attention/topk.cu."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_int64
from typing import NamedTuple

from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.operands import address_of, dense_rows, pointers

_SHARED_BYTES = 25 << 10


class Arguments(ctypes.Structure):
    _fields_ = (
        *pointers("scores", "lengths", "starts", "out"),
        ("score_stride", c_int64),
        ("out_stride", c_int64),
        ("columns", c_int),
        ("k", c_int),
    )


class Schedule(NamedTuple):
    """A schedule changes speed, and never the result."""

    cluster: int = 1  # Blocks that share a long row.
    threads: int = 512
    values: int = 16  # The scores that a thread keeps in registers.


def kernel_spec(schedule: Schedule) -> KernelSpec:
    macros = tuple((name.upper(), value) for name, value in schedule._asdict().items())
    return KernelSpec("topk", macros, schedule.threads, _SHARED_BYTES)


def _as_int32(bounds: Tensor, columns: int) -> Tensor:
    """A bare cast would wrap a large bound round."""
    return (bounds if bounds.itemsize == 4 else bounds.clamp(0, columns).int()).contiguous()


def prepare(device: int, out: Tensor, scores: Tensor, schedule: Schedule) -> Callable[..., None]:
    strides = dense_rows(scores).stride(0), out.stride(0)
    arguments = Arguments(None, None, None, None, *strides, scores.shape[1], out.shape[1])
    grid = len(out) * schedule.cluster, 1
    fields = "out", "scores", "lengths", "starts"
    run = launch.prepare(kernel_spec(schedule), device, grid, arguments, *fields)

    def fill(out: Tensor, scores: Tensor, lengths: Tensor, starts: Tensor | None) -> None:
        scores = dense_rows(scores)
        lengths = _as_int32(lengths, scores.shape[1])
        starts = None if starts is None else _as_int32(starts, scores.shape[1])
        run(out.data_ptr(), scores.data_ptr(), lengths.data_ptr(), address_of(starts))

    return fill
