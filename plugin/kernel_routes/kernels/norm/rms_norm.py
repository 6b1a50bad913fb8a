"""csrc/norm/rms_norm.cu, and the CPU path that gives its bits."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_uint

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.gemm import summation
from kernel_routes.kernels.operands import pointers
from kernel_routes.kernels.rows import CHUNK_VALUES, Layout, Rows
from kernel_routes.tiles import ceil_div

MOST_COLUMNS = 32768  # A row stays in registers.
_LEAST_THREADS = 128


class Arguments(ctypes.Structure):
    _fields_ = (
        ("x", Rows),
        ("residual", Rows),
        *pointers("weight", "out", "sum"),
        ("rows", c_uint),
        ("columns", c_int),
        ("eps", c_float),
        ("offset", c_float),
    )


def split_row(columns: int) -> tuple[int, int]:
    """The threads that share a row, and the chunks of each. This sets the order of summation."""
    chunks = ceil_div(columns, CHUNK_VALUES)
    threads = min(1 << (chunks.bit_length() - 1), 256 if chunks <= 1024 else 512)
    return threads, ceil_div(chunks, threads)


def weight_offset(zero_centered: bool) -> float:
    return 1.0 if zero_centered else -0.0  # Adding -0 changes nothing, not even a zero's sign.


def kernel_spec(dtype: torch.dtype, columns: int, *, aligned: bool = True) -> KernelSpec:
    row_threads, chunks = split_row(columns)
    threads = max(row_threads, _LEAST_THREADS)
    macros = {"FP16": dtype == torch.float16, "ALIGNED": aligned, "THREADS": threads}
    sizes = {"ROW_THREADS": row_threads, "CHUNKS": chunks}
    return KernelSpec("rms_norm", (*macros.items(), *sizes.items()), threads, threads // 32 * 4)


def prepare(
    device: int, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, zero_centered: bool
) -> Callable[..., None]:
    """The result takes the outputs, and then the same arguments."""
    x_layout = Layout(x)
    weight_layout = Layout(weight)
    residual_layout = Layout(x if residual is None else residual)
    rows, columns = x_layout.count, x.shape[-1]
    aligned = x_layout.is_aligned and weight_layout.is_aligned and residual_layout.is_aligned
    spec = kernel_spec(x.dtype, columns, aligned=aligned)
    arguments = Arguments(
        x_layout.rows,
        residual_layout.rows,
        None,
        None,
        None,
        rows,
        columns,
        eps,
        weight_offset(zero_centered),
    )
    row_threads, _ = split_row(columns)
    grid = ceil_div(rows, spec.threads // row_threads), 1
    fields = "x.data", "weight", "out", "residual.data", "sum"
    run = launch.prepare(spec, device, grid, arguments, *fields)

    def fill(
        outs: Sequence[Tensor],
        x: Tensor,
        weight: Tensor,
        _: float,
        residual: Tensor | None,
        __: bool,
    ) -> None:
        x, weight = x_layout.readable(x), weight_layout.readable(weight)
        addresses = [x.data_ptr(), weight.data_ptr(), outs[0].data_ptr()]
        if residual is not None:
            residual = residual_layout.readable(residual)
            addresses += residual.data_ptr(), outs[1].data_ptr()
        run(*addresses)

    return fill


def fill_on_cpu(
    outs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    zero_centered: bool,
) -> None:
    if residual is not None:
        x = torch.add(x, residual, out=outs[1])
    columns = x.shape[-1]
    threads, chunks = split_row(columns)
    rows = x.reshape(-1, columns).float()
    squares = torch.nn.functional.pad(rows * rows, (0, threads * chunks * CHUNK_VALUES - columns))
    sums = rows.new_zeros((threads, len(rows)))
    for chunk in squares.view(-1, chunks, threads, CHUNK_VALUES).permute(1, 3, 2, 0):
        for values in chunk:
            sums += values
    # Through float64, since a vectorised FP32 root need not be correctly rounded.
    root = (summation.tree_sum(sums) / columns + eps).double().sqrt().float()
    factors = weight.float() + weight_offset(zero_centered)
    outs[0].view(-1, columns).copy_(rows * (1 / root)[:, None] * factors)
