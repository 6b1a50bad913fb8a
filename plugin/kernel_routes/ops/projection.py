"""One product x @ weight.T + bias, as the ops hand it to the kernel or to the CPU."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.formats import tiling
from kernel_routes.formats.stored import DTYPES, StoredWeight, unpack_bands
from kernel_routes.ops.summation import cpu_product
from kernel_routes.tiles import SEGMENTS

# Takes x, bias and out, which must be laid out as those that it was prepared for.
PreparedLaunch = Callable[[Tensor, Tensor | None, Tensor], None]


class Projection(NamedTuple):
    out: Tensor  # Dense, and FP32 or of x's type.
    weight: Tensor | StoredWeight
    bias: Tensor | None = None


def check_operand(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but x is {x.dtype}.")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}.")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}.")


def check_buffer(weight: StoredWeight) -> None:
    """Apart from `plan`, which also runs on fake tensors."""
    data = weight.data
    is_whole = data.is_contiguous() and data.numel() >= weight.least_nbytes(*weight.shape)
    if data.dtype != torch.uint8 or not is_whole or data.data_ptr() % 16:
        raise ValueError(f"data is not a packed weight of shape {list(weight.shape)}.")


def require_dtype_of(weight: StoredWeight, x: Tensor) -> None:
    """For the ops' wrappers: a buffer of bytes does not say what it was packed from."""
    if weight.dtype != x.dtype:
        raise TypeError(f"The weight was packed from {weight.dtype}, but x is {x.dtype}.")


def check_operands(
    x: Tensor,
    weight: Tensor | StoredWeight,
    bias: Tensor | None = None,
    *,
    any_strides: bool = False,
) -> None:
    """The kernels take bare pointers."""
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be bfloat16 or float16, not {x.dtype}.")
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ValueError(f"weight must be a non-empty matrix, not of shape {list(weight.shape)}.")
    rows, columns = weight.shape
    check_operand("x", x, (*x.shape[:-1], columns), x)
    if bias is not None:
        check_operand("bias", bias, (rows,), x)
    if weight.device != x.device:
        raise ValueError(f"weight is on {weight.device}, but x is on {x.device}.")
    if (plain := plain_form(weight)) is not None:
        check_operand("weight", plain, (rows, columns), x)
        if plain.stride(1) != 1 and columns > 1 and not any_strides:
            raise ValueError("weight must have contiguous rows.")


def plan(
    x: Tensor,
    weight: Tensor | StoredWeight,
    bias: Tensor | None = None,
    *,
    fp32: bool = False,
    any_strides: bool = False,
) -> Projection:
    """Checks the operands, and makes the output."""
    check_operands(x, weight, bias, any_strides=any_strides)
    out = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float32 if fp32 else x.dtype)
    return Projection(out, weight, None if bias is None else bias.contiguous())


def plain_form(weight: Tensor | StoredWeight) -> Tensor | None:
    return weight.original if isinstance(weight, StoredWeight) else weight


def _bands(weight: Tensor | StoredWeight) -> Iterator[tuple[slice, Tensor]]:
    if isinstance(weight, StoredWeight):
        return unpack_bands(weight)
    return ((rows, weight[rows]) for rows, _ in tiling.bands(weight.shape, weight.device))


def fill_on_cpu(x: Tensor, projection: Projection, segments: int = SEGMENTS) -> None:
    out, weight, bias = projection
    for rows, band in _bands(weight):
        sums = cpu_product(x, band, segments)
        out.view(len(x), -1)[:, rows] = sums if bias is None else sums + bias[rows]
