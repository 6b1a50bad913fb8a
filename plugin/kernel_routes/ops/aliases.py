"""The released names of the GEMM in torch.ops.kernel_routes, which saved programs may hold."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes.formats.packed import PackedWeight
from kernel_routes.ops import linear
from kernel_routes.ops.library import register_alias
from kernel_routes.tiles import SEGMENTS


def _packed_linear(x: Tensor, data: Tensor, rows: int, columns: int, *rest: Any) -> Tensor:
    original, bias, segments, fp32 = rest + (None, False)[len(rest) - 2 :]
    weight = PackedWeight(data, (rows, columns), original, x.dtype)
    return linear.gemms(x, [weight], bias, [fp32], segments)[0]


register_alias("plain_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", linear.plain_linear)
register_alias(
    "packed_linear(Tensor x, Tensor data, SymInt rows, SymInt columns, Tensor? original, "
    "Tensor? bias, SymInt? segments=None, bool fp32=False) -> Tensor",
    _packed_linear,
)
register_alias(
    "products(Tensor x, Tensor[] weights, Tensor? bias, SymInt segments, bool fp32) -> Tensor[]",
    lambda x, ws, bias, segments, fp32: linear.gemms(x, ws, bias, [fp32] * len(ws), segments),
)
register_alias(
    "aux_gemv(Tensor x, Tensor?[] plain, Tensor?[] data, SymInt[] formats, SymInt[] rows, "
    "bool[] fp32, bool constant) -> Tensor[]",
    lambda *a: torch.ops.kernel_routes.linear(*a[:5], None, a[5], SEGMENTS, a[6]),
)
