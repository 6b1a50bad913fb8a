"""One activation times several small weights in one launch, with no joined copy of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_routes.formats.fp13 import Fp13Weight
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.ops import library, projection
from kernel_routes.ops.linear import fill
from kernel_routes.ops.projection import Projection

MAX_TOKENS = 16  # The routes' limit. The op takes any batch.
_FORMATS = {kind.format_number: kind for kind in (PackedWeight, Fp13Weight)}


def _plan(x: Tensor, *descriptions: Sequence[Any]) -> list[Projection]:
    plans = []
    for plain, data, number, rows, fp32 in zip(*descriptions, strict=True):
        shape = (rows, x.shape[-1])
        weight = plain if data is None else _FORMATS[int(number)](data, shape, plain, x.dtype)
        plans.append(projection.plan(x, weight, fp32=fp32))
    return plans


def _aux_gemv(
    x: Tensor,
    plain: Sequence[Tensor | None],
    data: Sequence[Tensor | None],
    formats: Sequence[int],
    rows: Sequence[int],
    fp32: Sequence[bool],
    constant: bool,
) -> list[Tensor]:
    return fill(x, _plan(x, plain, data, formats, rows, fp32), constant=constant)


_OP = library.register("aux_gemv", _aux_gemv, lambda *a: [p.out for p in _plan(*a[:-1])])


def _describe(x: Tensor, weight: Tensor | StoredWeight, dtype: torch.dtype) -> tuple[Any, ...]:
    if not isinstance(weight, Tensor | StoredWeight):
        raise TypeError(
            f"A weight must be a tensor or a packed one, not a {type(weight).__name__}."
        )
    if dtype not in (torch.float32, x.dtype):
        raise TypeError(f"An output must be float32 or {x.dtype}, as x is; not {dtype}.")
    if x.ndim == 0 or tuple(weight.shape[1:]) != (x.shape[-1],):
        raise ValueError(
            f"x of shape {list(x.shape)} does not fit a weight of {list(weight.shape)}."
        )
    fp32 = dtype == torch.float32
    if isinstance(weight, Tensor):
        return weight, None, 0, weight.shape[0], fp32
    projection.require_dtype_of(weight, x)
    return weight.original, weight.data, weight.format_number, weight.shape[0], fp32


def aux_gemv(
    x: Tensor,
    weights: Sequence[Tensor | StoredWeight],
    out_dtypes: Sequence[torch.dtype],
    *,
    constant_weights: bool = False,
) -> tuple[Tensor, ...]:
    """A dense x @ weight.T for each plain, packed or FP13 weight, in FP32 or in x's type.

    An output's bits do not depend on the other weights. Three weights share a launch, unless they
    mix the packed format with FP13. `constant_weights` promises that no kernel just ahead on the
    stream writes the weights, so that they can be fetched while it runs.
    """
    if isinstance(weights, Tensor | StoredWeight):
        raise TypeError("weights must be a list or a tuple, even of one weight.")
    if len(weights) != len(out_dtypes) or not weights:
        raise ValueError(f"Got {len(weights)} weights and {len(out_dtypes)} output types.")
    described = [_describe(x, *pair) for pair in zip(weights, out_dtypes, strict=True)]
    columns = [[row[i] for row in described] for i in range(len(described[0]))]
    return tuple(_OP(x, *columns, constant_weights))
