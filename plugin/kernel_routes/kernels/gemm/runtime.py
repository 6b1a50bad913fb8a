"""Compiles and loads the GEMM kernels that `heuristics` chooses, for a call or ahead of any."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.formats import unpack
from kernel_routes.kernels.gemm import (
    cublas,
    decode_gemm,
    decode_gemm_activated,
    heuristics,
    plain_gemm,
    sm80_packed_gemm,
    sm90_packed_gemm,
    sm90_prefill_gemm,
    summation,
)
from kernel_routes.kernels.gemm.decode_gemm import Fill
from kernel_routes.kernels.gemm.heuristics import ActivatedChoice, Fallback, Gemm
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.kernels.operands import Weight
from kernel_routes.tiles import SEGMENTS, Tile

FillOne = Callable[[Tensor, Any, Tensor | None, Tensor], None]  # x, one weight, the bias, out.


def _prepare_unpacking(device: int, gemm: Gemm) -> FillOne:
    """Unpacks in equal bands. The allocator hands every band, of every layer, the same block."""
    x, (weight,), (out,), segments, _ = gemm
    rows, columns = weight.shape
    band_rows = heuristics.band_rows(rows, columns)
    steps = []
    for start in range(0, rows, band_rows):
        band = slice(start, start + band_rows)
        shape = min(band_rows, rows - start), columns
        unpacked = unpack.empty(shape, weight.dtype, "meta")
        part = torch.empty((len(x), shape[0]), dtype=out.dtype, device="meta")
        on_band = Gemm(x, [unpacked], [part], segments)
        choice = heuristics.choose(devices.gpu(device), on_band)
        in_place = torch.empty((len(x), rows), dtype=out.dtype, device="meta")[:, band]
        takes_stride = isinstance(choice, plain_gemm.Schedule) and choice.can_fill(in_place)
        multiply = prepare(
            device, on_band._replace(outs=[in_place if takes_stride else part]), choice
        )
        steps.append((band, unpack.prepare(device, weight, shape, start), multiply, takes_stride))

    def fill(x: Tensor, weight: StoredWeight, bias: Tensor | None, out: Tensor) -> None:
        for band, unpack_band, multiply, takes_stride in steps:
            part = out if band_rows >= rows else operands.as_rows(out)[:, band]
            # cuBLAS takes a stride too, but fuses no bias then.
            is_for_cublas = not segments and bias is None
            needs_copy = not (part.is_contiguous() or takes_stride or is_for_cublas)
            target = part.new_empty(part.shape) if needs_copy else part
            multiply(x, [unpack_band(weight)], None if bias is None else bias[band], [target])
            if needs_copy:
                part.copy_(target)

    return fill


def _prepare_separate_launches(device: int, gemm: Gemm) -> Fill:
    weights, outs = gemm.weights, gemm.outs
    step = decode_gemm.MOST_WEIGHTS if len(weights) > decode_gemm.MOST_WEIGHTS else 1
    groups = [slice(start, start + step) for start in range(0, len(weights), step)]
    fills = [prepare(device, gemm._replace(weights=weights[g], outs=outs[g])) for g in groups]

    def fill(x: Tensor, weights: Any, bias: Tensor | None, outs: Sequence[Tensor]) -> None:
        for group, fill_group in zip(groups, fills, strict=True):
            fill_group(x, weights[group], bias, outs[group])

    return fill


def _prepare_kept_weight(device: int, gemm: Gemm) -> Fill:
    multiply = prepare(device, gemm._replace(weights=[gemm.weights[0].original]))

    def fill(x: Tensor, weights: Any, bias: Tensor | None, outs: Sequence[Tensor]) -> None:
        multiply(x, [weights[0].original], bias, outs)

    return fill


def prepare(device: int | None, gemm: Gemm, choice: Any = None) -> Fill:
    """Compiles and loads what the choice needs. A device of None is the CPU."""
    segments = gemm.segments or SEGMENTS
    if device is None:
        return partial(summation.fill_on_cpu, segments)
    if choice is None:
        choice = heuristics.choose(devices.gpu(device), gemm)
    x, weight, out = gemm.x, gemm.weights[0], gemm.outs[0]
    fill_one: FillOne
    match choice:
        case Tile():
            return decode_gemm.prepare(device, x, gemm.weights, gemm.outs, choice)
        case Fallback.SEPARATE_LAUNCHES:
            return _prepare_separate_launches(device, gemm)
        case Fallback.KEPT_WEIGHT:
            return _prepare_kept_weight(device, gemm)
        case Fallback.UNPACK:
            fill_one = _prepare_unpacking(device, gemm)
        case Fallback.CUBLAS:
            fill_one = partial(cublas.gemm, devices.gpu(device).arch)
        case plain_gemm.Schedule():
            fill_one = plain_gemm.prepare(device, x, weight, out, segments, choice)
        case sm90_packed_gemm.Schedule():
            fill_one = sm90_packed_gemm.prepare(device, x, weight, out, choice)
        case sm90_prefill_gemm.Schedule():
            fill_one = sm90_prefill_gemm.prepare(device, x, weight, out, choice)
        case sm80_packed_gemm.Schedule():
            fill_one = sm80_packed_gemm.prepare(device, x, weight, out, choice)
    return lambda x, weights, bias, outs: fill_one(x, weights[0], bias, outs[0])


def preload(weight: Weight, segments: int | None, *, fp32: bool = False) -> None:
    """Compiles what any dense batch on this weight will need, so that no request waits for it."""
    device = devices.index_of(weight if isinstance(weight, Tensor) else weight.data)
    if device is None:
        return
    for tokens in heuristics.BATCHES:
        x = torch.empty((tokens, weight.shape[1]), dtype=weight.dtype, device="meta")
        out = x.new_empty((tokens, weight.shape[0]), dtype=torch.float32 if fp32 else x.dtype)
        prepare(device, Gemm(x, [weight], [out], segments))


def prepare_activated(
    device: int, x: Tensor, weight: StoredWeight, activation: Activation, choice: ActivatedChoice
) -> FillOne:
    """For a gate-and-up GEMM with the activation in its epilogue."""
    if isinstance(choice, decode_gemm_activated.Block):
        return decode_gemm_activated.prepare(device, x, weight, choice, activation)
    # x stands in for the output, of which only the type is read.
    if isinstance(choice, sm90_prefill_gemm.Schedule):
        return sm90_prefill_gemm.prepare(device, x, weight, x, choice, activation)
    return sm90_packed_gemm.prepare(device, x, weight, x, choice, activation)


def preload_activated(weight: StoredWeight, segments: int | None, activation: Activation) -> None:
    device = devices.index_of(weight.data)
    if device is None:
        return
    for choice, x in heuristics.activated_choices(devices.gpu(device), weight, segments).items():
        prepare_activated(device, x, weight, activation, choice)
