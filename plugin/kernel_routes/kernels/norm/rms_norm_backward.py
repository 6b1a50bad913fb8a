"""csrc/norm/rms_norm_backward.cu, and the same gradients by torch's ops."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_uint
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.norm import rms_norm
from kernel_routes.kernels.operands import address_of, as_rows, pointers
from kernel_routes.kernels.rows import CHUNK_VALUES, Layout, Rows
from kernel_routes.tiles import ceil_div

MOST_COLUMNS = 16384  # The sums of a wider weight would not fit in registers.
# Enough to fill a large GPU. It does not go by the GPU, so that the order of summation does not.
_MOST_THREADS = 1 << 17


class Operands(NamedTuple):
    x: Tensor  # With any residual added.
    weight: Tensor
    of_out: Tensor
    of_sum: Tensor | None
    eps: float
    zero_centered: bool


Fill = Callable[[Sequence[Tensor], Operands], None]  # Fills the gradients of x and the weight.


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, Rows) for name in ("x", "of_out", "of_sum")),
        *pointers("weight", "of_x", "of_weight"),
        ("rows", c_uint),
        ("columns", c_int),
        ("eps", c_float),
        ("offset", c_float),
    )


def kernel_spec(dtype: torch.dtype, columns: int, *, aligned: bool = True) -> KernelSpec:
    forward = rms_norm.kernel_spec(dtype, columns, aligned=aligned)
    return replace(forward, name="rms_norm_backward", shared_bytes=2 * forward.shared_bytes)


def prepare(device: int, example: Operands) -> Fill:
    of_sum = example.x if example.of_sum is None else example.of_sum
    layouts = [Layout(each) for each in (example.x, example.of_out, of_sum, example.weight)]
    rows = layouts[0].count
    columns = example.x.shape[-1]
    spec = kernel_spec(example.x.dtype, columns, aligned=all(each.is_aligned for each in layouts))
    row_threads, chunks = rms_norm.split_row(columns)
    block_teams = spec.threads // row_threads
    blocks = min(ceil_div(rows, block_teams), _MOST_THREADS // spec.threads)
    sums_shape = blocks * block_teams, chunks * row_threads * CHUNK_VALUES
    arguments = _Arguments(
        *(layout.rows for layout in layouts[:3]),
        rows=rows,
        columns=columns,
        eps=example.eps,
        offset=rms_norm.weight_offset(example.zero_centered),
    )
    fields = "x.data", "of_out.data", "of_sum.data", "weight", "of_x", "of_weight"
    run = launch.prepare(spec, device, (blocks, 1), arguments, *fields)

    def fill(outs: Sequence[Tensor], operands: Operands) -> None:
        of_x, of_weight = outs
        inputs = operands.x, operands.of_out, operands.of_sum, operands.weight
        readable = [
            None if each is None else layout.readable(each)
            for each, layout in zip(inputs, layouts, strict=True)
        ]
        team_sums = of_x.new_empty(sums_shape, dtype=torch.float32)
        run(*map(address_of, readable), of_x.data_ptr(), team_sums.data_ptr())
        of_weight.copy_(team_sums[:, :columns].sum(0))

    return fill


def fill_by_torch(outs: Sequence[Tensor], operands: Operands) -> None:
    x, weight, of_out, of_sum, eps, zero_centered = operands
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.rsqrt(norms * norms / x.shape[-1] + eps)
    normed = x * scale
    of_normed = of_out * (weight.float() + rms_norm.weight_offset(zero_centered))
    along = (of_normed * normed).mean(-1, keepdim=True)
    of_x = torch.addcmul(of_normed, normed, -along) * scale
    outs[0].copy_(of_x if of_sum is None else of_x + of_sum)
    outs[1].copy_(as_rows(of_out * normed).sum(0))
