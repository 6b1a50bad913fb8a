"""x @ weight.T + bias, for one x and any weights, in any format and at any batch size."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats import stored
from kernel_routes.formats.stored import PLAIN, StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import heuristics, runtime, summation
from kernel_routes.kernels.gemm.decode_gemm import Fill
from kernel_routes.kernels.operands import Weight, as_rows
from kernel_routes.ops import library, packing
from kernel_routes.tiles import SEGMENTS


def _outputs(
    x: Tensor,
    weights: Sequence[Weight],
    bias: Tensor | None,
    fp32: Sequence[bool],
    segments: int | None,
    constant: bool,
) -> list[Tensor]:
    if segments is not None:
        summation.check_shards(segments)
    elif any(fp32):
        raise ValueError("An FP32 result needs the number of segments.")
    for weight in weights:
        operands.check_gemm(x, weight, bias)
    return [
        x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float32 if wide else x.dtype)
        for weight, wide in zip(weights, fp32, strict=True)
    ]


def _prepare_launch(outs: list[Tensor], x: Tensor, weights: Sequence[Weight], *rest: Any) -> Fill:
    for weight in weights:
        if isinstance(weight, StoredWeight):
            operands.check_buffer(weight)
    segments, constant = rest[-2:]
    gemm = heuristics.Gemm(as_rows(x), weights, outs, segments, constant)
    return runtime.prepare(devices.index_of(x), gemm)


def _prepare(outs: list[Tensor], x: Tensor, weights: Sequence[Weight], *rest: Any) -> library.Fill:
    fill = _prepare_launch(outs, x, weights, *rest)
    with_unpacked = [
        i
        for i, weight in enumerate(weights)
        if isinstance(weight, StoredWeight) and weight.original is not None
    ]

    def fill_all(outs: list[Tensor], x: Tensor, weights: Any, bias: Tensor | None, *_: Any) -> None:
        for i in with_unpacked:
            packing.follow_original(weights[i])
        fill(as_rows(x), weights, None if bias is None else bias.contiguous(), outs)

    return fill_all


_general_plan = library.planner(_outputs, _prepare)


def plan(x: Tensor, weights: Sequence[Weight], bias: Tensor | None, *rest: Any) -> library.Run:
    """A layer's usual call has nothing to reshape or to repack, and goes straight to its launch."""
    is_plain_call = x.ndim == 2 and x.numel() and (bias is None or bias.is_contiguous())
    are_only_stored = all(isinstance(w, StoredWeight) and w.original is None for w in weights)
    if not (is_plain_call and are_only_stored):
        return _general_plan(x, weights, bias, *rest)
    outs = _outputs(x, weights, bias, *rest)
    allocate = operands.allocator(*outs)
    fill = _prepare_launch(outs, x, weights, *rest)

    def run(x: Tensor, weights: Sequence[Weight], bias: Tensor | None, *_: Any) -> list[Tensor]:
        outs = allocate(x)
        fill(x, weights, bias, outs)
        return outs

    return run


_planned = library.PlannedOp(plan)


def _from_flat(x: Tensor, *flat: Any) -> tuple[Any, ...]:
    """The op takes a weight as its unpacked tensor, its bytes, its format's number and its rows."""
    weights = []
    for plain, data, number, rows in zip(*flat[:4], strict=True):
        if number == PLAIN:
            weights.append(plain)
        else:
            kind = stored.format_of(int(number))
            weights.append(kind(data, (rows, x.shape[-1]), plain, x.dtype))
    return x, weights, *flat[4:]


def _fake(
    x: Tensor,
    plain: Sequence[Tensor | None],
    data: Sequence[Tensor | None],
    formats: Sequence[int],
    rows: Sequence[int],
    bias: Tensor | None,
    fp32: Sequence[bool],
    segments: int | None,
    constant: bool,
) -> list[Tensor]:
    return _outputs(*_from_flat(x, plain, data, formats, rows, bias, fp32, segments, constant))


_OP = library.register("linear", lambda *flat: _planned.run(*_from_flat(*flat)), _fake)


def gemms(
    x: Tensor,
    weights: Sequence[Weight],
    bias: Tensor | None = None,
    fp32: Sequence[bool] | None = None,
    segments: int | None = SEGMENTS,
    constant: bool = False,
) -> list[Tensor]:
    """A result for each weight, in FP32 or x's type. See `Gemm` for the last two arguments."""
    rest = bias, fp32 or [False] * len(weights), segments, constant
    outs: list[Tensor] | None = _planned.try_eager(x, weights, *rest)
    if outs:
        return outs
    flat: list[tuple[Any, ...]] = []
    for weight in weights:
        operands.check_gemm(x, weight)  # A weight's bytes do not say what they were packed from.
        if isinstance(weight, StoredWeight):
            stored.require_stored(weight)
            flat.append((weight.original, weight.data, weight.format_number, weight.shape[0]))
        else:
            flat.append((weight, None, PLAIN, 0))
    plain, data, formats, rows = ([each[i] for each in flat] for i in range(4))
    return list(_OP(x, plain, data, formats, rows, *rest))


def gemm_plan_key(weight: Weight, fp32: bool, segments: int | None) -> Hashable | None:
    """What a layer's plan depends on, besides x and the bias. None if it has an unpacked weight.

    It is for weights that the store has allocated, whose buffers are always aligned.
    """
    if isinstance(weight, Tensor) or weight.original is not None:
        return None
    return weight.layout, weight.data.get_device(), fp32, segments


def layer_gemm(
    x: Tensor, weight: Weight, bias: Tensor | None, fp32: bool, segments: int | None
) -> Tensor:
    """`gemms` for a routed layer's one weight, in less of the host's time."""
    arguments = x, (weight,), bias, (fp32,), segments, False
    run = None
    key = gemm_plan_key(weight, fp32, segments)
    if key is not None:
        run = library.find_plan((plan, key), (x, bias), plan, arguments)
    outs = gemms(*arguments) if run is None else run(x, (weight,), bias)
    out: Tensor = outs[0]
    return out


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In decode, the bits of `packed_linear(x, pack(weight), bias)`, from the weight as it is."""
    return gemms(x, [weight], bias)[0]


def packed_linear(x: Tensor, packed: StoredWeight, bias: Tensor | None = None) -> Tensor:
    """Sums in FP32, adds the bias and rounds once.

    Up to 32 tokens, the bits are those of `deterministic_linear`, which takes packed weights too.
    """
    stored.require_stored(packed)
    return gemms(x, [packed], bias, segments=None)[0]


def aux_gemv(
    x: Tensor,
    weights: Sequence[Weight],
    out_dtypes: Sequence[torch.dtype],
    *,
    constant_weights: bool = False,
) -> tuple[Tensor, ...]:
    """A dense x @ weight.T for each plain, packed or FP13 weight, in FP32 or in x's type.

    An output's bits do not depend on the other weights. Three weights share a launch, unless they
    mix the packed format with FP13. `constant_weights` promises that no kernel just ahead on the
    stream writes the weights, so that they can be fetched while it runs.
    """
    if type(weights) is not list and isinstance(weights, Tensor | StoredWeight):
        raise TypeError("weights must be a list or a tuple, even of one weight.")
    if len(weights) != len(out_dtypes) or not weights:
        raise ValueError(f"Got {len(weights)} weights and {len(out_dtypes)} output types.")
    fp32 = []
    for dtype in out_dtypes:
        is_fp32 = dtype == torch.float32
        if not is_fp32 and dtype != x.dtype:
            raise TypeError(f"An output must be float32 or {x.dtype}, as x is; not {dtype}.")
        fp32.append(is_fp32)
    return tuple(gemms(x, list(weights), None, fp32, SEGMENTS, constant_weights))
