"""csrc/common/rows.cuh: a tensor's rows, by two strides."""

import ctypes
from ctypes import c_int64, c_uint, c_void_p

from torch import Tensor

CHUNK_VALUES = 8
_MOST_ROWS = 2**31 - 1


class Rows(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("group_stride", c_int64),
        ("row_stride", c_int64),
        ("group_rows", c_uint),
    )


def _in_place(x: Tensor) -> Rows | None:
    """None if two strides cannot describe the rows, or if their values are not neighbours."""
    # The leading dimensions, from the innermost, with contiguous neighbours merged.
    sizes: list[int] = []
    strides: list[int] = []
    for dim in reversed(range(x.ndim - 1)):
        if sizes and x.stride(dim) == sizes[-1] * strides[-1]:
            sizes[-1] *= x.shape[dim]
        elif x.shape[dim] > 1:
            sizes.append(x.shape[dim])
            strides.append(x.stride(dim))
    if len(sizes) > 2 or (x.stride(-1) != 1 and x.shape[-1] > 1):
        return None
    group_rows = sizes[0] if sizes else 1
    row_stride = strides[0] if sizes else 0
    group_stride = strides[1] if len(sizes) > 1 else 0
    return Rows(None, group_stride, row_stride, group_rows)


class Layout:
    """How a kernel reads tensors that are laid out as this one."""

    def __init__(self, x: Tensor) -> None:
        self.count = x.numel() // x.shape[-1]
        if self.count > _MOST_ROWS:
            raise ValueError(f"A call may have {_MOST_ROWS:,} rows. Split the batch.")
        rows = _in_place(x)
        self.needs_copy = rows is None
        self.rows = Rows(None, x.shape[-1], 0, 1) if rows is None else rows
        sizes = x.shape[-1], self.rows.group_stride, self.rows.row_stride
        starts_aligned = self.needs_copy or x.data_ptr() % 16 == 0
        self.is_aligned = starts_aligned and all(size % CHUNK_VALUES == 0 for size in sizes)

    def readable(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.needs_copy else x
