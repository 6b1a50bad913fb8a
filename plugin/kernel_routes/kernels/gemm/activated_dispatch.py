"""Which kernel, if any, has an MLP's activation in the epilogue of its gate-and-up GEMM."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kernel_routes import tiles
from kernel_routes.cuda import device as devices
from kernel_routes.cuda.tensor_map import can_map
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.gemm import decode_gemm_activated, dispatch, sm90_packed_gemm
from kernel_routes.kernels.gemm.decode_gemm_activated import Block
from kernel_routes.kernels.gemm.dispatch import Gemm
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.kernels.operands import is_aligned
from kernel_routes.tiles import MAX_DECODE_TOKENS, SEGMENTS, TILE_ROWS, Gpu

Choice = Block | sm90_packed_gemm.Schedule
Fill = Callable[[Tensor, StoredWeight, Tensor | None, Tensor], None]  # x, the weight, bias, out.
_LONG_ROW = 4096  # From this many columns, a block lives long enough to repay a cluster's barriers.


def _for_decode(gpu: Gpu, x: Tensor, weight: StoredWeight, segments: int | None) -> Choice | None:
    (rows, columns), tokens = weight.shape, tiles.token_class(len(x))
    load = tiles.row_tiles_per_multiprocessor(gpu, rows)
    if load < 2 or tiles.forced_size("linear", tokens):  # Half as many blocks would leave it idle.
        return None
    if tokens > 8 and dispatch.decodes_by_wgmma(gpu, x, weight, segments):
        return sm90_packed_gemm.choose_schedule(gpu, tokens, rows, columns, segments)
    tile = tiles.for_linear(gpu, tokens, rows, columns, segments or SEGMENTS)
    if tile.row_tiles % 2 == 0:
        return Block(tile)
    if tokens == 8 and columns >= _LONG_ROW:
        return Block(tile, paired=True)
    return Block(replace(tile, row_tiles=tile.row_tiles + 1, stages=2))


def choose(gpu: Gpu, x: Tensor, weight: StoredWeight, segments: int | None) -> Choice | None:
    """None where the GEMM and the activation are launched apart."""
    if gpu.arch != tiles.HOPPER or weight.original is not None or not weight.has_wgmma_kernel:
        return None
    if weight.shape[0] % (2 * TILE_ROWS) or x.stride(1) != 1 or not can_map(x) or not is_aligned(x):
        return None
    if len(x) <= MAX_DECODE_TOKENS:
        return _for_decode(gpu, x, weight, segments)
    # In the fastest order, it stays ahead of unpacking at any size.
    tokens = len(x) if len(x) <= dispatch.MOST_TOKENS else dispatch.BATCHES[-2]  # As preloaded.
    choice: object = sm90_packed_gemm.choose_schedule(gpu, tokens, *weight.shape, segments)
    if segments is not None:
        choice = dispatch.choose(gpu, Gemm(x, [weight], [x], segments))
    return choice if isinstance(choice, sm90_packed_gemm.Schedule) and choice.splits == 1 else None


def prepare(
    device: int, x: Tensor, weight: StoredWeight, activation: Activation, choice: Choice
) -> Fill:
    if isinstance(choice, Block):
        return decode_gemm_activated.prepare(device, x, weight, choice, activation)
    return sm90_packed_gemm.prepare(device, x, weight, x, choice, activation)  # It is of x's type.


def for_each_batch(
    gpu: Gpu, weight: StoredWeight, segments: int | None
) -> Iterator[tuple[Choice, Tensor]]:
    """Every choice that a dense batch gets on this weight, with a likeness of the batch."""
    for tokens in dispatch.BATCHES:
        x = torch.empty((tokens, weight.shape[1]), dtype=weight.dtype, device="meta")
        if choice := choose(gpu, x, weight, segments):
            yield choice, x


def batches(gpu: Gpu, weight: StoredWeight, segments: int | None) -> dict[Choice, Tensor]:
    """Each choice once, with its smallest batch."""
    return dict(reversed([*for_each_batch(gpu, weight, segments)]))


def preload(weight: StoredWeight, segments: int | None, activation: Activation) -> None:
    if (device := devices.index_of(weight.data)) is not None:
        for choice, x in batches(devices.gpu(device), weight, segments).items():
            prepare(device, x, weight, activation, choice)
