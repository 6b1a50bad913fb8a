"""csrc/moe/experts_route.cu, and the same choice on the CPU."""

import ctypes
from collections.abc import Callable
from ctypes import c_int

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import logits as logit_rows
from kernel_routes.kernels.gemm import summation
from kernel_routes.kernels.operands import pointers
from kernel_routes.tiles import ceil_div

MOST_CHOICES = LANES
MOST_EXPERTS = 32 * LANES


class Arguments(ctypes.Structure):
    _fields_ = (
        ("logits", logit_rows.Logits),
        *pointers("weights", "ids"),
        ("top_k", c_int),
        ("renormalizes", c_int),
    )


def kernel_spec(dtype: torch.dtype, experts: int) -> KernelSpec:
    macros = *logit_rows.macros(dtype), ("VALUES", ceil_div(experts, LANES))
    return KernelSpec("experts_route", macros, LANES, 0)


def _fill_on_cpu(outs: list[Tensor], logits: Tensor, top_k: int, renormalize: bool) -> None:
    ranked, ids = logits.float().sort(dim=1, descending=True, stable=True)
    shares = logit_rows.cpu_exp(ranked - ranked[:, :1])
    total = summation.padded_tree_sum(shares.T[: top_k if renormalize else None])
    outs[0].copy_(shares[:, :top_k] / total[:, None])
    outs[1].copy_(ids[:, :top_k])


def prepare(
    device: int | None, logits: Tensor, top_k: int, renormalize: bool
) -> Callable[..., None]:
    """The result takes the weights and ids to fill, and then the op's arguments."""
    if device is None:
        return _fill_on_cpu
    arguments = Arguments(logit_rows.struct_of(logits), top_k=top_k, renormalizes=renormalize)
    spec = kernel_spec(logits.dtype, logits.shape[1])
    fields = "logits.data", "weights", "ids"
    run = launch.prepare(spec, device, (len(logits), 1), arguments, *fields)

    def fill(outs: list[Tensor], logits: Tensor, *_: object) -> None:
        logits = logit_rows.readable(logits)
        run(logits.data_ptr(), *map(Tensor.data_ptr, outs))

    return fill
