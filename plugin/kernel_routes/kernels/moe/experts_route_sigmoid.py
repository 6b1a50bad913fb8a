"""csrc/moe/experts_route_sigmoid.cu, and the same choice on the CPU."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels import logits as logit_rows
from kernel_routes.kernels.gemm import summation
from kernel_routes.kernels.moe import experts_route
from kernel_routes.kernels.operands import pointers

MOST_GROUPS = LANES
LEAST_TOTAL = 1e-20  # Added to the sum of a token's weights, as Transformers does.


class Settings(NamedTuple):
    top_k: int
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0


class Arguments(ctypes.Structure):
    _fields_ = (
        ("logits", logit_rows.Logits),
        *pointers("bias", "weights", "ids"),
        *((name, c_int) for name in ("top_k", "groups", "top_groups", "renormalizes")),
        ("scale", c_float),
    )


def kernel_spec(dtype: torch.dtype, experts: int) -> KernelSpec:
    return replace(experts_route.kernel_spec(dtype, experts), name="experts_route_sigmoid")


def _best_first(x: Tensor) -> Tensor:
    return x.argsort(dim=-1, descending=True, stable=True)


def _fill_on_cpu(outs: list[Tensor], logits: Tensor, bias: Tensor, *arguments: Any) -> None:
    settings = Settings(*arguments)
    scores = logits.double().sigmoid().float()
    biased = scores + bias
    if settings.top_groups < settings.groups:
        by_group = biased.unflatten(1, (settings.groups, -1))
        dropped = _best_first(by_group.topk(2).values.sum(2))[:, settings.top_groups :]
        by_group[torch.arange(len(logits))[:, None], dropped] = -torch.inf
    ids = _best_first(biased)[:, : settings.top_k]
    weights = scores.gather(1, ids)
    if settings.renormalize:
        weights /= summation.padded_tree_sum(weights.T)[:, None] + LEAST_TOTAL
    outs[0].copy_(weights * settings.scale)
    outs[1].copy_(ids)


def prepare(device: int | None, logits: Tensor, settings: Settings) -> Callable[..., None]:
    """The result takes the weights and ids to fill, and then the op's arguments."""
    if device is None:
        return _fill_on_cpu
    arguments = Arguments(logit_rows.struct_of(logits), None, None, None, *settings)
    spec = kernel_spec(logits.dtype, logits.shape[1])
    fields = "logits.data", "bias", "weights", "ids"
    run = launch.prepare(spec, device, (len(logits), 1), arguments, *fields)

    def fill(outs: list[Tensor], logits: Tensor, bias: Tensor, *_: object) -> None:
        inputs = [logit_rows.readable(logits), bias.contiguous()]
        run(*map(Tensor.data_ptr, inputs + outs))

    return fill
