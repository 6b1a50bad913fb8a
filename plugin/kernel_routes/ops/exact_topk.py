"""The exact top k of each row of scores, in one order that never varies."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.device import gpu
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.ops import library
from kernel_routes.tiles import HOPPER, Gpu

MOST_K = 2048
_SHARED_BYTES = 25 << 10


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("scores", "lengths", "starts", "out")),
        ("score_stride", c_int64),
        ("out_stride", c_int64),
        ("columns", c_int),
        ("k", c_int),
    )


class Schedule(NamedTuple):
    """It changes speed only."""

    cluster: int = 1  # Blocks that share a long row.
    threads: int = 512
    values: int = 16  # The scores that a thread keeps in registers.


def choose_schedule(device: Gpu, rows: int, columns: int) -> Schedule:
    """By the width, since the lengths are known only on the device."""
    alone = Schedule()
    if device.arch < HOPPER or columns <= alone.threads * alone.values:
        return alone
    fitting = (size for size in (8, 4, 2) if rows * size <= 2 * device.multiprocessors)
    return next(map(Schedule, fitting), alone)


def schedules_of(device: Gpu) -> set[Schedule]:
    return {choose_schedule(device, 2**i, columns) for i in range(10) for columns in (1, 2**20)}


@functools.cache
def kernel_spec(schedule: Schedule) -> KernelSpec:
    macros = tuple((name.upper(), value) for name, value in schedule._asdict().items())
    return KernelSpec("topk", macros, schedule.threads, _SHARED_BYTES)


def preload(device: int) -> None:
    for schedule in schedules_of(gpu(device)):
        load_kernel(kernel_spec(schedule), device)


def launch(
    scores: Tensor, lengths: Tensor, row_starts: Tensor | None, out: Tensor, schedule: Schedule
) -> None:
    scores = scores if scores.stride(1) == 1 else scores.contiguous()
    bounds = [None if t is None else t.int().contiguous() for t in (lengths, row_starts)]
    addresses = (None if t is None else t.data_ptr() for t in (scores, *bounds, out))
    strides = scores.stride(0), out.stride(0)
    arguments = Arguments(*addresses, *strides, scores.shape[1], out.shape[1])
    kernel = load_kernel(kernel_spec(schedule), scores.get_device())
    kernel.launch((len(out) * schedule.cluster, 1), arguments)


def _fill_on_cpu(scores: Tensor, lengths: Tensor, row_starts: Tensor | None, out: Tensor) -> None:
    starts = [0] * len(out) if row_starts is None else row_starts.clamp(min=0).tolist()
    out.fill_(-1)
    for whole, start, length, chosen in zip(scores, starts, lengths.tolist(), out, strict=True):
        row = whole[start : start + max(length, 0)]
        # An ascending sort puts NaN last.
        best = row.neg().sort(stable=True).indices[: len(chosen)]
        chosen[: len(best)] = best.sort().values


def _check(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None) -> None:
    if scores.dtype != torch.float32 or scores.ndim != 2:
        raise TypeError(
            f"scores must be a float32 matrix, not {scores.dtype} of shape {list(scores.shape)}."
        )
    if not 1 <= k <= MOST_K:
        raise ValueError(f"k must be from 1 to {MOST_K}, not {k}.")
    for name, bounds in (("lengths", lengths), ("row_starts", row_starts)):
        if bounds is None:
            continue
        if bounds.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, not {bounds.dtype}.")
        if bounds.shape != scores.shape[:1] or bounds.device != scores.device:
            raise ValueError(f"{name} must have {len(scores)} values, on {scores.device}.")


def topk_into(out: Tensor, scores: Tensor, lengths: Tensor, row_starts: Tensor | None) -> None:
    """`topk` for a caller that has the output already, and is not being compiled."""
    _check(scores, lengths, out.shape[-1], row_starts)
    is_dense = out.ndim == 2 and (out.stride(1) == 1 or out.shape[1] == 1)
    if not is_dense or (out.dtype, len(out), out.device) != (
        torch.int32,
        len(scores),
        scores.device,
    ):
        raise ValueError(f"out must be {len(scores)} dense int32 rows, on {scores.device}.")
    if not scores.is_cuda:
        _fill_on_cpu(scores, lengths, row_starts, out)
    elif len(out):
        schedule = choose_schedule(gpu(scores.get_device()), *scores.shape)
        launch(scores, lengths, row_starts, out, schedule)


def _output(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None) -> Tensor:
    _check(scores, lengths, k, row_starts)
    return scores.new_empty((scores.shape[0], k), dtype=torch.int32)


def _topk(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None) -> Tensor:
    out = _output(scores, lengths, k, row_starts)
    topk_into(out, scores, lengths, row_starts)
    return out


_OP = library.register("topk", _topk, _output)


def topk(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None = None) -> Tensor:
    """int32 [rows, k]: where the k largest of `scores[row, start : start + length]` are.

    Indices count from the row's start, ascend, and are padded with -1. Ties go to the lower index,
    -0.0 ties with 0.0, and NaN ranks last. A row is cut off at the matrix's edge.
    """
    out: Tensor = _OP(scores, lengths, k, row_starts)
    return out
