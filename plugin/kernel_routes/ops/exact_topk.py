"""The exact top k of each row of scores, in one order that never varies."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.kernels.attention import heuristics
from kernel_routes.kernels.attention import topk as kernel
from kernel_routes.ops import library

MOST_K = 2048


def _fill_on_cpu(out: Tensor, scores: Tensor, lengths: Tensor, row_starts: Tensor | None) -> None:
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


def _plan_into(out: Tensor, scores: Tensor, lengths: Tensor, starts: Tensor | None) -> library.Run:
    _check(scores, lengths, out.shape[-1], starts)
    is_dense = out.ndim == 2 and (out.stride(1) == 1 or out.shape[1] == 1)
    matches_scores = len(out) == len(scores) and out.device == scores.device
    if not is_dense or not matches_scores or out.dtype != torch.int32:
        raise ValueError(f"out must be {len(scores)} dense int32 rows, on {scores.device}.")
    device = devices.index_of(scores)
    if device is None or len(out) == 0:
        return _fill_on_cpu
    schedule = heuristics.choose_topk_schedule(devices.gpu(device), *scores.shape)
    return kernel.prepare(device, out, scores, schedule)


# `topk` for a caller that has the output already, and is not being compiled.
topk_into = library.PlannedOp(_plan_into).run


def _output(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None) -> Tensor:
    _check(scores, lengths, k, row_starts)
    return scores.new_empty((scores.shape[0], k), dtype=torch.int32)


def _prepare(out: Tensor, scores: Tensor, lengths: Tensor, k: int, starts: Any) -> library.Fill:
    fill = _plan_into(out, scores, lengths, starts)
    return lambda out, scores, lengths, _, starts: fill(out, scores, lengths, starts)


_OP = library.prepared_op("topk", _output, _prepare)


def topk(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None = None) -> Tensor:
    """int32 [rows, k]: where the k largest of `scores[row, start : start + length]` are.

    Indices count from the row's start, ascend, and are padded with -1. Ties go to the lower index,
    -0.0 ties with 0.0, and NaN ranks last. A row is cut off at the matrix's edge.
    """
    out: Tensor = _OP(scores, lengths, k, row_starts)
    return out
