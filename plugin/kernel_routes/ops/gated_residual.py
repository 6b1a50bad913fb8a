"""The two projections of Qwen3.8-Flash-Next's gated residual, with the same bits in any batch.

lowrank = silu(W_down @ xn / streams)      inject = W_inject @ xn
out = mean over streams of sigmoid(W_up @ lowrank) * xn
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernel_routes import envs, tiles
from kernel_routes.cuda import device as devices
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import gated_gemm, heuristics
from kernel_routes.kernels.gemm.summation import cpu_gemm
from kernel_routes.kernels.operands import as_rows, dense_rows
from kernel_routes.ops import library
from kernel_routes.ops.gated_silu import cpu_sigmoid

MOST_STREAMS = 16


def _cpu_sums(x: Tensor, weight: Tensor, segments: int, round_sums: bool) -> Tensor:
    sums = cpu_gemm(x, weight, segments)
    return sums.to(x.dtype).float() if round_sums else sums


def _check(x: Tensor, weight: Tensor, streams: int, size: str | None) -> None:
    if not 1 <= streams <= MOST_STREAMS:
        raise ValueError(f"streams must be from 1 to {MOST_STREAMS}, not {streams}.")
    if size is not None:
        envs.parse_tile_size(size)
    operands.check_gemm(x, weight)
    if not operands.has_dense_rows(weight):
        raise ValueError("weight must have contiguous rows.")


def _down_outputs(
    xn: Tensor,
    weight: Tensor,
    streams: int,
    rank: int,
    round_sums: bool,
    constant: bool,
    size: str | None,
) -> list[Tensor]:
    _check(xn, weight, streams, size)
    if rank < 1 or not (rank == len(weight) or rank + streams <= len(weight)):
        raise ValueError(
            f"A weight of {len(weight)} rows does not hold {rank} for the down projection, "
            f"and then none or {streams} for the injection."
        )
    inject_width = 0 if rank == len(weight) else streams
    return [xn.new_empty((*xn.shape[:-1], width)) for width in (rank, inject_width)]


def _prepare_down(outs: list[Tensor], xn: Tensor, weight: Tensor, *options: Any) -> library.Fill:
    streams, rank, round_sums, constant, size = options
    tokens = len(as_rows(xn))
    width = outs[1].shape[-1]

    def matrices(xn: Tensor, lowrank: Tensor, inject: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if xn.ndim != 2:
            lowrank, inject = lowrank.view(tokens, rank), inject.view(tokens, width)
        return dense_rows(xn), lowrank, inject

    def on_cpu(weight: Tensor, x: Tensor, lowrank: Tensor, inject: Tensor) -> None:
        sums = _cpu_sums(x, weight[: rank + width], tiles.DOWN_SEGMENTS, round_sums)
        scaled = sums[:, :rank] / streams
        lowrank.copy_(scaled * cpu_sigmoid(scaled))
        inject.copy_(sums[:, rank:])

    fill: gated_gemm.Fill = on_cpu
    if (device := devices.index_of(xn)) is not None:
        table = partial(tiles.for_down, columns=xn.shape[-1], early=constant)
        tile = heuristics.choose_gated(devices.gpu(device), "down", tokens, table, size)
        fill = gated_gemm.prepare_down(
            device, tile, streams, round_sums, weight, *matrices(xn, *outs)
        )
    return lambda outs, xn, weight, *_: fill(weight, *matrices(xn, *outs))


def _mix_output(
    lowrank: Tensor,
    xn: Tensor,
    weight: Tensor,
    streams: int,
    round_sums: bool,
    constant: bool,
    size: str | None,
) -> Tensor:
    _check(lowrank, weight, streams, size)
    operands.check_operand("xn", xn, (*lowrank.shape[:-1], len(weight)), lowrank)
    if len(weight) % streams:
        raise ValueError(f"A weight of {len(weight)} rows does not hold {streams} equal streams.")
    return xn.new_empty((*xn.shape[:-1], len(weight) // streams))


def _prepare_mix(
    out: Tensor, lowrank: Tensor, xn: Tensor, weight: Tensor, *options: Any
) -> library.Fill:
    streams, round_sums, constant, size = options

    def on_cpu(weight: Tensor, x: Tensor, xn: Tensor, out: Tensor) -> None:
        mixed = cpu_sigmoid(_cpu_sums(x, weight, 1, round_sums)) * xn
        total = sum(mixed.chunk(streams, 1), torch.zeros_like(out, dtype=torch.float32))
        out.copy_(total / streams)

    fill: gated_gemm.Fill = on_cpu
    if (device := devices.index_of(xn)) is not None:
        matrices = dense_rows(lowrank), dense_rows(xn), as_rows(out)
        table = partial(tiles.for_mix, rank=weight.shape[1], streams=streams, early=constant)
        tile = heuristics.choose_gated(devices.gpu(device), "mix", len(matrices[0]), table, size)
        fill = gated_gemm.prepare_mix(device, tile, round_sums, weight, *matrices)
    return lambda out, x, xn, weight, *_: fill(weight, dense_rows(x), dense_rows(xn), as_rows(out))


_DOWN_OP = library.prepared_op("gated_residual_down", _down_outputs, _prepare_down)
_MIX_OP = library.prepared_op("gated_residual_mix", _mix_output, _prepare_mix)


def gated_residual_down(
    xn: Tensor,
    weight: Tensor,
    streams: int,
    rank: int | None = None,
    *,
    round_sums: bool = False,
    constant_weights: bool = False,
    tile: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`lowrank`, and `inject` if the weight has more than `rank` rows. Rows past both are padding.

    `round_sums` rounds the GEMM's result before its activation, as vLLM does; SGLang keeps FP32.
    `constant_weights` is as in `aux_gemv`, and `tile` a size as in KERNEL_ROUTES_TILE.
    """
    rank = weight.shape[0] if rank is None else rank
    lowrank, inject = _DOWN_OP(xn, weight, streams, rank, round_sums, constant_weights, tile)
    return lowrank, inject if rank < weight.shape[0] else None


def gated_residual_mix(
    lowrank: Tensor,
    xn: Tensor,
    weight: Tensor,
    streams: int,
    *,
    round_sums: bool = False,
    constant_weights: bool = False,
    tile: str | None = None,
) -> Tensor:
    """`out`, from the up weight [streams * hidden, rank]. The options are as above."""
    out: Tensor = _MIX_OP(lowrank, xn, weight, streams, round_sums, constant_weights, tile)
    return out
