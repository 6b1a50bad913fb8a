"""Operands as the kernels take them: bare pointers, so every layout is checked first."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from kernel_routes.formats.stored import DTYPES, PLAIN, StoredWeight, require_stored
from kernel_routes.formats.tiling import tile_counts

Weight = Tensor | StoredWeight
guards: Any = torch._C._dynamo.guards  # What torch.compile's own code calls. Its stubs lack parts.


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("rows", c_int), ("columns", c_int))


class StoredMatrix(ctypes.Structure):
    _fields_ = (
        ("header", c_void_p),
        *((name, c_int64) for name in ("bytes", "index_start", "patch_start")),
        ("row_tiles", c_int),
        ("column_tiles", c_int),
    )


def pointers(*names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, c_void_p) for name in names)


def matrix(tensor: Tensor) -> Matrix:
    return Matrix(None, tensor.stride(0), *tensor.shape)


def stored_matrix(weight: StoredWeight) -> StoredMatrix:
    return StoredMatrix(None, 0, *weight.patch_sections(), *tile_counts(*weight.shape))


def reader_of(kind: type[StoredWeight] | None) -> tuple[dict[str, int], str]:
    """The macros and the reader.cuh of a kernel that reads this format, or only plain weights."""
    if kind is None:
        return {"FORMAT": PLAIN}, ""
    alias = f"template <class Element> using StoredReader = kernel_routes::{kind.reader}<Element>;"
    macros = {"FORMAT": kind.format_number, "LAYOUT_VERSION": kind.layout_version}
    return macros, f"{kind.reader_source}\n{alias}\n"


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def allocator(*examples: Tensor) -> Callable[[Tensor], list[Tensor]]:
    """Makes empty tensors like these dense ones, on the device of the tensor that it is given."""
    layouts = [(tuple(each.shape), each.stride(), each.dtype) for each in examples]

    def allocate(beside: Tensor) -> list[Tensor]:
        # Inductor's way skips the dispatcher, but knows only the current device.
        if beside.is_cuda and beside.get_device() == torch._C._cuda_getDevice():
            return [*starmap(guards._empty_strided_cuda, layouts)]
        return [beside.new_empty(shape, dtype=dtype) for shape, _, dtype in layouts]

    return allocate


def is_aligned(rows: Tensor) -> bool:
    """Whether every row starts and ends on a 16-byte boundary."""
    return rows.data_ptr() % 16 == 0 and rows.stride(0) % 8 == 0 and rows.shape[1] % 8 == 0


def as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def dense_rows(x: Tensor) -> Tensor:
    rows = as_rows(x)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def plain_tensor(weight: Weight) -> Tensor | None:
    """The weight itself if it is a tensor, or else the unpacked weight that it keeps, if any."""
    return weight if isinstance(weight, Tensor) else weight.original


def check_input(x: Tensor) -> None:
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be bfloat16 or float16, not {x.dtype}.")
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension.")


def check_operand(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but x is {x.dtype}.")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}.")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}.")


def check_buffer(weight: StoredWeight) -> None:
    """This is separate from `check_gemm`, which also runs on fake tensors."""
    require_stored(weight)
    data = weight.data
    is_whole = data.is_contiguous() and data.numel() >= weight.least_nbytes(*weight.shape)
    if data.dtype != torch.uint8 or not is_whole or data.data_ptr() % 16:
        raise ValueError(f"data is not a packed weight of shape {list(weight.shape)}.")


def check_gemm(x: Tensor, weight: Weight, bias: Tensor | None = None) -> None:
    if not isinstance(weight, Weight):
        raise TypeError(f"A weight must be a tensor or packed, not a {type(weight).__name__}.")
    if not isinstance(weight, Tensor) and weight.dtype != x.dtype:
        raise TypeError(f"The weight was packed from {weight.dtype}, but x is {x.dtype}.")
    check_input(x)
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ValueError(f"weight must be a non-empty matrix, not of shape {list(weight.shape)}.")
    rows, columns = weight.shape
    check_operand("x", x, (*x.shape[:-1], columns), x)
    if bias is not None:
        check_operand("bias", bias, (rows,), x)
    if weight.device != x.device:
        raise ValueError(f"weight is on {weight.device}, but x is on {x.device}.")
    plain = plain_tensor(weight)
    if plain is not None:
        check_operand("weight", plain, (rows, columns), x)


def has_dense_rows(weight: Weight) -> bool:
    plain = plain_tensor(weight)
    return plain is None or plain.stride(1) == 1 or plain.shape[1] == 1
