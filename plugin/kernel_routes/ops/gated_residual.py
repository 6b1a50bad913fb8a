"""The two projections of Qwen3.8-Flash-Next's gated residual, with the same bits in any batch.

lowrank = silu(W_down @ xn / streams)      inject = W_inject @ xn
out = mean over streams of sigmoid(W_up @ lowrank) * xn
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kernel_routes import envs, tiles
from kernel_routes.cuda.device import gpu
from kernel_routes.ops import gated_cuda, gemm_cuda, library, product, projection
from kernel_routes.ops.gated_silu import cpu_sigmoid
from kernel_routes.ops.summation import cpu_product
from kernel_routes.tiles import Gpu, Tile

MOST_STREAMS = 16


def _tile(
    kernel: str, xn: Tensor, choose: Callable[[Gpu, int], Tile], size: str | None
) -> Tile | None:
    """None is the large-batch kernel."""
    device, tokens = gpu(xn.get_device()), len(xn)
    tile = choose(device, tiles.token_class(tokens))
    if size is not None:
        return tiles.resized(device, tile, envs.parse_tile_size(size))
    is_large = tokens > tiles.MAX_DECODE_TOKENS and device.arch >= gemm_cuda.MIN_ARCH
    return None if is_large else tiles.in_force(device, kernel, tokens, tile)


def _dense_rows(tensor: Tensor) -> Tensor:
    rows = product.as_rows(tensor)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _cpu_sums(x: Tensor, weight: Tensor, segments: int, round_sums: bool) -> Tensor:
    sums = cpu_product(x, weight, segments)
    return sums.to(x.dtype).float() if round_sums else sums


def _check(x: Tensor, weight: Tensor, streams: int, size: str | None) -> None:
    if not 1 <= streams <= MOST_STREAMS:
        raise ValueError(f"streams must be from 1 to {MOST_STREAMS}, not {streams}.")
    if size is not None:
        envs.parse_tile_size(size)
    projection.check_operands(x, weight)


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
    widths = rank, 0 if rank == len(weight) else streams
    return [xn.new_empty((*xn.shape[:-1], width)) for width in widths]


def _down(
    xn: Tensor,
    weight: Tensor,
    streams: int,
    rank: int,
    round_sums: bool,
    constant: bool,
    size: str | None,
) -> list[Tensor]:
    outputs = _down_outputs(xn, weight, streams, rank, round_sums, constant, size)
    if xn.numel() == 0:
        return outputs
    x = _dense_rows(xn)
    lowrank, inject = (out.view(len(x), out.shape[-1]) for out in outputs)
    weight = weight[: rank + inject.shape[1]]
    if x.is_cuda:
        tile = _tile("down", x, partial(tiles.for_down, columns=x.shape[1], early=constant), size)
        gated_cuda.down(x, weight, lowrank, inject, streams, round_sums, tile)
    else:
        sums = _cpu_sums(x, weight, tiles.DOWN_SEGMENTS, round_sums)
        scaled = sums[:, :rank] / streams
        lowrank.copy_(scaled * cpu_sigmoid(scaled))
        inject.copy_(sums[:, rank:])
    return outputs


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
    projection.check_operand("xn", xn, (*lowrank.shape[:-1], len(weight)), lowrank)
    if len(weight) % streams:
        raise ValueError(f"A weight of {len(weight)} rows does not hold {streams} equal streams.")
    return xn.new_empty((*xn.shape[:-1], len(weight) // streams))


def _mix(
    lowrank: Tensor,
    xn: Tensor,
    weight: Tensor,
    streams: int,
    round_sums: bool,
    constant: bool,
    size: str | None,
) -> Tensor:
    out = _mix_output(lowrank, xn, weight, streams, round_sums, constant, size)
    if out.numel() == 0:
        return out
    x, xn, rows = _dense_rows(lowrank), _dense_rows(xn), product.as_rows(out)
    if x.is_cuda:
        choose = partial(tiles.for_mix, rank=x.shape[1], streams=streams, early=constant)
        gated_cuda.mix(x, xn, weight, rows, round_sums, _tile("mix", xn, choose, size))
    else:
        gated = cpu_sigmoid(_cpu_sums(x, weight, 1, round_sums)) * xn
        total = torch.zeros_like(rows, dtype=torch.float32)
        for stream in gated.chunk(streams, 1):
            total += stream
        rows.copy_(total / streams)
    return out


_DOWN_OP = library.register("gated_residual_down", _down, _down_outputs)
_MIX_OP = library.register("gated_residual_mix", _mix, _mix_output)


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

    `round_sums` rounds a product before its activation, as vLLM does; SGLang keeps it in FP32.
    `constant_weights` is as in `aux_gemv`, and `tile` a size as in KERNEL_ROUTES_TILE.
    """
    rank = len(weight) if rank is None else rank
    lowrank, inject = _DOWN_OP(xn, weight, streams, rank, round_sums, constant_weights, tile)
    return lowrank, inject if rank < len(weight) else None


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
