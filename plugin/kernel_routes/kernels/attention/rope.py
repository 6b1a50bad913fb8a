"""csrc/attention/rope.cu, and the same bits on the CPU."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.operands import Matrix, matrix, pointers
from kernel_routes.tiles import ceil_div

_THREADS = 256
_FIELDS = ("inputs.0.data", "inputs.1.data", "positions", "table.data", "outputs.0", "outputs.1")


class Arguments(ctypes.Structure):
    _fields_ = (
        ("inputs", Matrix * 2),
        ("outputs", c_void_p * 2),
        ("table", Matrix),
        *pointers("positions"),
        ("direction", c_float),
        ("head_size", c_int),
    )


def kernel_spec(dtype: torch.dtype) -> KernelSpec:
    return KernelSpec(
        "rope", (("FP16", dtype == torch.float16), ("THREADS", _THREADS)), _THREADS, 0
    )


def fill_on_cpu(
    outs: list[Tensor],
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    table: Tensor,
    head_size: int,
    direction: float,
) -> None:
    is_inside = (positions >= 0) & (positions < len(table))
    angles = table[positions * is_inside].float().where(is_inside[:, None], torch.nan)
    cosine, sine = angles[:, None].chunk(2, dim=2)
    sine = direction * sine
    for out, x in zip(outs, (q, k), strict=True):
        turned, rest = x.unflatten(1, (-1, head_size)).tensor_split([table.shape[1]], dim=2)
        first, second = turned.chunk(2, dim=2)
        halves = first * cosine - second * sine, second * cosine + first * sine
        out.copy_(torch.cat((*halves, rest), dim=2).flatten(1))


def _readable(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def prepare(
    device: int | None,
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    table: Tensor,
    head_size: int,
    direction: float,
) -> Callable[..., None]:
    """The result takes both outputs, and then these arguments but the device."""
    if device is None:
        return fill_on_cpu
    q, k, table = _readable(q, k, table)
    inputs = (Matrix * 2)(matrix(q), matrix(k))
    arguments = Arguments(inputs, table=matrix(table), direction=direction, head_size=head_size)
    grid = len(q), ceil_div((q.shape[1] + k.shape[1]) // 2, _THREADS)
    run = launch.prepare(kernel_spec(q.dtype), device, grid, arguments, *_FIELDS)

    def fill(
        outs: list[Tensor], q: Tensor, k: Tensor, positions: Tensor, table: Tensor, *_: object
    ) -> None:
        tensors = _readable(q, k, positions.long(), table)
        run(*map(Tensor.data_ptr, tensors + outs))

    return fill
