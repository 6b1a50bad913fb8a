"""x @ weight.T + bias for small batches, from a packed or a plain weight, with the same bits."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kernel_routes.formats.packed import PackedWeight, layout_of, require_packed, unpack_bands
from kernel_routes.ops import library, linear_cuda
from kernel_routes.ops.summation import cpu_product

_CPU_BAND_ROWS = 4096


def _check_operand(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor.dtype != torch.bfloat16:
        raise TypeError(f"{name} must be bfloat16, not {tensor.dtype}.")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}.")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}.")


def _new_output(
    x: Tensor, rows: int, columns: int, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Checks the operands first: the kernel takes bare pointers and can check nothing."""
    _check_operand("x", x, (*x.shape[:-1], columns), x)
    if bias is not None:
        _check_operand("bias", bias, (rows,), x)
    if weight is not None:
        _check_operand("weight", weight, (rows, columns), x)
        if weight.stride(1) != 1 and columns > 1:
            raise ValueError("weight must have contiguous rows.")
    return x.new_empty((*x.shape[:-1], rows))


def _fill(
    out: Tensor,
    x: Tensor,
    plain: Tensor | None,
    packed: Tensor | None,
    bias: Tensor | None,
    cpu_bands: Iterable[tuple[slice, Tensor]],
) -> Tensor:
    if out.numel() == 0:
        return out
    x, flat = x.reshape(-1, x.shape[-1]), out.view(-1, out.shape[-1])
    if x.is_cuda:
        x = x if x.stride(1) == 1 else x.contiguous()
        linear_cuda.launch(flat, x, plain, packed, None if bias is None else bias.contiguous())
    else:
        for rows, band in cpu_bands:
            sums = cpu_product(x, band)
            flat[:, rows] = sums if bias is None else sums + bias[rows]
    return out


def _packed_output(
    x: Tensor, data: Tensor, rows: int, columns: int, original: Tensor | None, bias: Tensor | None
) -> Tensor:
    if data.device != x.device:
        raise ValueError(f"The packed weight is on {data.device}, but x is on {x.device}.")
    return _new_output(x, rows, columns, original, bias)


def _packed_linear(
    x: Tensor, data: Tensor, rows: int, columns: int, original: Tensor | None, bias: Tensor | None
) -> Tensor:
    out = _packed_output(x, data, rows, columns, original, bias)
    is_whole = data.is_contiguous() and data.numel() >= layout_of(rows, columns).patch_start
    if data.dtype != torch.uint8 or not is_whole or data.data_ptr() % 16:
        raise ValueError(f"data is not a packed weight of shape {[rows, columns]}.")
    bands = unpack_bands(PackedWeight(data, (rows, columns), original))
    return _fill(out, x, original, data, bias, bands)


def _plain_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"weight must be a non-empty matrix, not of shape {list(weight.shape)}.")
    return _new_output(x, weight.shape[0], weight.shape[1], weight, bias)


def _plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = _plain_output(x, weight, bias)
    slices = (slice(row, row + _CPU_BAND_ROWS) for row in range(0, len(weight), _CPU_BAND_ROWS))
    return _fill(out, x, weight, None, bias, ((rows, weight[rows]) for rows in slices))


_PACKED_OP = library.register("packed_linear", _packed_linear, _packed_output)
_PLAIN_OP = library.register("plain_linear", _plain_linear, _plain_output)


def packed_linear(x: Tensor, packed: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Sums in FP32, adds the bias and rounds once. Any batch works; small ones are fast."""
    require_packed(packed)
    out: Tensor = _PACKED_OP(x, packed.data, *packed.shape, packed.original, bias)
    return out


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The bits of `packed_linear(x, pack(weight), bias)`, from the weight as it is."""
    out: Tensor = _PLAIN_OP(x, weight, bias)
    return out
