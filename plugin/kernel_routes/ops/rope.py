"""Rotary position embedding from a table, with the same bits on every device, and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.cuda import device as devices
from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.attention import rope as kernel
from kernel_routes.ops import gradients, library


def _outputs(
    q: Tensor, k: Tensor, positions: Tensor, table: Tensor, head: int, direction: float
) -> list[Tensor]:
    if q.dtype not in DTYPES or len({(x.dtype, x.device, x.ndim) for x in (q, k, table)}) > 1:
        raise TypeError("q, k and the table must be matrices of one 16-bit type, on one device.")
    if table.shape[1] % 2 or not 0 < table.shape[1] <= head:
        raise ValueError(f"A table of {table.shape[1]} columns cannot turn heads of {head}.")
    if head % 2 or q.shape[1] % head or k.shape[1] % head:
        raise ValueError(f"Rows of {q.shape[1]} and {k.shape[1]} are not even heads of {head}.")
    if positions.shape != q.shape[:1] or k.shape[0] != q.shape[0] or positions.device != q.device:
        raise ValueError("q, k and positions must have the same tokens, on one device.")
    return [q.new_empty(q.shape), k.new_empty(k.shape)]


def _prepare(_: list[Tensor], q: Tensor, *arguments: Any) -> library.Fill:
    return kernel.prepare(devices.index_of(q), q, *arguments)


_OP = library.prepared_op("rope", _outputs, _prepare)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, head_size: int, *angles: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*angles)
        ctx.head_size = head_size
        return tuple(_OP(q, k, *angles, head_size, 1.0))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_q: Tensor, of_k: Tensor) -> tuple[Tensor | None, ...]:
        return *_OP(of_q, of_k, *ctx.saved_tensors, ctx.head_size, -1.0), None, None, None


def rope(
    q: Tensor, k: Tensor, positions: Tensor, table: Tensor, head_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """q and k are [tokens, heads * head size]. A position's row holds cosines, then sines.

    Of a head that is wider than the table, only the leading columns turn.
    """
    head_size = table.shape[1] if head_size is None else head_size
    if gradients.is_wanted(q, k):
        q, k = _Rope.apply(q, k, head_size, positions, table)
    else:
        q, k = _OP(q, k, positions, table, head_size, 1.0)
    return q, k
