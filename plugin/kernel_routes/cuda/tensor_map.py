"""Descriptors for Hopper's bulk tensor copies (TMA), with the 128-byte swizzle of boxes.cuh."""

import ctypes
import functools
from typing import Any

from torch import Tensor

from kernel_routes.cuda import bindings
from kernel_routes.cuda.bindings import checked
from kernel_routes.cuda.launch import Encode, in_context

TensorMap = ctypes.c_uint64 * 16
_LINE_BYTES = 128
_MOST_ADDRESSES = 512  # For one layout: more than a model has layers of one shape.


def can_map(tensor: Tensor) -> bool:
    """Whether every row of a tensor with contiguous rows starts on a 16-byte boundary."""
    strides = [stride * tensor.itemsize for stride in tensor.stride()[:-1]]
    return tensor.data_ptr() % 16 == 0 and all(s > 0 and s % 16 == 0 for s in strides)


def encoder(device: int, tensor: Tensor, lines: int, line_bytes: int = _LINE_BYTES) -> Encode:
    """For boxes of that many lines from the last two dimensions of tensors with this layout.

    Lines of another length are not swizzled.
    """
    layout = tensor.itemsize, tuple(tensor.shape), tensor.stride()
    return _encoder(device, *layout, lines, line_bytes)


def window_encoder(device: int, rows: int, columns: int, lines: int) -> Encode:
    """For boxes of a dense 16-bit matrix that are cut short at any row, which a kernel chooses.

    Window z is the `lines` rows before row z. So the box at (x, lines - n, z) is the n rows before
    row z, and the rest of it lies outside the window.
    """
    shape = rows + 1, lines, columns
    encode = _encoder(device, 2, shape, (columns, columns, 1), lines, _LINE_BYTES)
    lead_bytes = 2 * lines * columns
    return lambda address: encode(address - lead_bytes)


@functools.lru_cache(maxsize=1024)
def _encoder(*layout: Any) -> Encode:
    """Every launch calls the result, so its cache is keyed by the address alone."""
    return functools.lru_cache(_MOST_ADDRESSES)(functools.partial(_encode, *layout))


def _encode(
    device: int,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    lines: int,
    line_bytes: int,
    address: int,
) -> bytes:
    driver = bindings.load("driver")
    swizzle = "128B" if line_bytes == _LINE_BYTES else "NONE"
    box = [line_bytes // itemsize, lines, 1][: len(shape)]
    with in_context(device):
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
                len(shape),
                address,
                [driver.cuuint64_t(size) for size in reversed(shape)],
                [driver.cuuint64_t(stride * itemsize) for stride in reversed(strides[:-1])],
                [driver.cuuint32_t(size) for size in box],
                [driver.cuuint32_t(1)] * len(shape),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return bytes(TensorMap.from_address(encoded.getPtr()))
