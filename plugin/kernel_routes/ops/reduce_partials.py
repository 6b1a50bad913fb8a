"""Finishes a sharded GEMM: sums the FP32 results of shards of K, adds the bias, rounds once."""

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.gemm import reduce_partials as kernel
from kernel_routes.kernels.gemm import summation
from kernel_routes.ops import library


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


def _fill_on_cpu(out: Tensor, parts: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    out.copy_(summation.tree_sum(parts) if bias is None else summation.tree_sum(parts) + bias)


def _prepare(out: Tensor, parts: Tensor, bias: Tensor | None, dtype: torch.dtype) -> library.Fill:
    if (device := devices.index_of(out)) is None:
        return _fill_on_cpu
    launch = kernel.prepare(device, parts, out, dtype if bias is None else bias.dtype)

    def fill(out: Tensor, parts: Tensor, bias: Tensor | None, _: torch.dtype) -> None:
        launch(parts.contiguous(), None if bias is None else bias.contiguous(), out)

    return fill


_OP = library.prepared_op("join_partials", _output, _prepare)


def join_partials(parts: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """Finishes a sum from `parts[i]`, the FP32 result of shard i of K. It has no gradient."""
    out: Tensor = _OP(parts, bias, dtype)
    return out
