"""The top of the tree: sums the FP32 results of shards of K, adds the bias and rounds once."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.formats.stored import DTYPES
from kernel_routes.ops import library, summation
from kernel_routes.tiles import ceil_div

_THREADS, _VALUES = 256, 4


class Arguments(ctypes.Structure):
    _fields_ = (
        ("parts", c_void_p),
        ("bias", c_void_p),
        ("out", c_void_p),
        ("count", c_int64),
        ("columns", c_int),
        ("out_is_fp32", c_int),
    )


@functools.cache
def kernel_spec(parts: int, *, fp16: bool) -> KernelSpec:
    macros = {"FP16": fp16, "PARTS": parts, "THREADS": _THREADS, "VALUES": _VALUES}
    return KernelSpec("join", tuple(macros.items()), _THREADS, 0)


def launch(parts: Tensor, bias: Tensor | None, out: Tensor) -> None:
    bias_address, fp32 = None if bias is None else bias.data_ptr(), out.dtype == torch.float32
    arguments = Arguments(
        parts.data_ptr(), bias_address, out.data_ptr(), out.numel(), out.shape[-1], fp32
    )
    spec = kernel_spec(len(parts), fp16=(out if bias is None else bias).dtype == torch.float16)
    grid = ceil_div(out.numel(), _THREADS * _VALUES), 1
    load_kernel(spec, out.get_device()).launch(grid, arguments)


def preload(parts: int, dtype: torch.dtype, device: int) -> None:
    for fp16 in {False, dtype == torch.float16}:
        load_kernel(kernel_spec(parts, fp16=fp16), device)


def check(partial: Tensor, shards: int, bias: Tensor | None, dtype: torch.dtype) -> None:
    if partial.dtype != torch.float32 or partial.ndim == 0:
        raise TypeError(
            f"Partial sums must be float32 rows, not {partial.dtype} of shape "
            f"{list(partial.shape)}. Give deterministic_linear the number of `shards`."
        )
    summation.check_shards(shards)
    if dtype not in (*DTYPES, torch.float32):
        raise TypeError(f"The sum can be bfloat16, float16 or float32, not {dtype}.")
    if bias is None:
        return
    if bias.dtype not in DTYPES or dtype not in (bias.dtype, torch.float32):
        raise TypeError(f"A bias of {bias.dtype} does not go with a sum of {dtype}.")
    if bias.shape != partial.shape[-1:] or bias.device != partial.device:
        raise ValueError(f"bias must have {partial.shape[-1]} values, on {partial.device}.")


def _output(parts: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    check(parts[0], len(parts), bias, dtype)
    return parts.new_empty(parts.shape[1:], dtype=dtype)


def _join(parts: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = _output(parts, bias, dtype)
    if not out.is_cuda:
        sums = summation.join(parts)
        out.copy_(sums if bias is None else sums + bias)
    elif out.numel():
        launch(parts.contiguous(), None if bias is None else bias.contiguous(), out)
    return out


_OP = library.register("join_partials", _join, _output)


def join_partials(parts: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """Finishes a sum from `parts[i]`, the FP32 result of shard i of K. It has no gradient."""
    out: Tensor = _OP(parts, bias, dtype)
    return out
