"""The struct and the macros of csrc/common/logits.cuh."""

import ctypes
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Logits(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("columns", c_int))


def check(logits: Tensor) -> None:
    if logits.dtype not in DTYPES:
        raise TypeError(f"logits must be bfloat16, float16 or float32, not {logits.dtype}.")
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must have a row for each token, not shape {list(logits.shape)}.")


def readable(logits: Tensor) -> Tensor:
    return logits if logits.stride(1) == 1 else logits.contiguous()


def struct_of(logits: Tensor) -> Logits:
    return Logits(None, readable(logits).stride(0), logits.shape[1])


def macros(dtype: torch.dtype) -> tuple[tuple[str, int], ...]:
    return ("FP16", dtype == torch.float16), ("FP32", dtype == torch.float32)


def cpu_exp(x: Tensor) -> Tensor:
    """Through float64: the last bit of a float32 exp depends on the value's place in its tensor."""
    return x.double().exp().float()
