"""The one map from a batch, the experts' shape and format, and the GPU to the experts' kernels.

All of them keep one order of summation, so the choice never changes a bit.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes import tiles
from kernel_routes.cuda import device as devices
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import plain_gemm, sm80_core
from kernel_routes.kernels.gemm.sm80_core import Block
from kernel_routes.kernels.moe import (
    decode_experts,
    expert_operands,
    experts_cpu,
    experts_down_sum,
    experts_sort,
    experts_spread,
    experts_sum,
    experts_tree,
    sm80_experts,
    sm90_experts,
)
from kernel_routes.kernels.moe.expert_operands import Experts, Projection, weight_addresses
from kernel_routes.kernels.moe.sm90_experts import Schedule
from kernel_routes.kernels.operands import Weight, address_of
from kernel_routes.tiles import Gpu, Tile, ceil_div

Fill = Callable[[Tensor, Experts], None]
How = Tile | Schedule | Block  # Which also says by which kernel.
_ALIGNMENT = 256
# Between them, these batches take every kernel that any batch takes.
_BATCHES = (*range(1, 64), *(round(2 ** (step / 4)) for step in range(24, 81)))


class Choice(NamedTuple):
    """Both GEMMs take runs of the same number of tokens."""

    first: How
    second: How
    sorts: bool = True
    sums: bool = False  # The second GEMM also adds up each token's slots.


def _fitted(gpu: Gpu, tile: Tile) -> Tile:
    return tile if gpu.arch == tiles.HOPPER else tiles.fitted(gpu, tile)


def _tile(gpu: Gpu, slots: int, run: int, weight: Weight) -> Tile:
    """One warp walks all of K, so a long walk needs many warps with deep rings."""
    _, rows, columns = weight.shape
    row_tiles, stages = 2, 4 if run == 16 and columns >= 2048 else 3
    if run == 8 and columns >= 2048:
        # A multiprocessor holds four blocks of 8 stages, or six of 6, which may spare a wave.
        blocks = slots * rows / (decode_experts.HALVES * tiles.TILE_ROWS * gpu.multiprocessors)
        row_tiles, stages = 1, 6 if 4 < blocks <= 6 else 8
    return _fitted(gpu, Tile(row_tiles, run, stages, segments=decode_experts.HALVES))


def choose(gpu: Gpu, call: Experts) -> Choice:
    (tokens, top_k), slots = call.topk_ids.shape, call.topk_ids.numel()
    # Under an expert map, most slots belong to other ranks.
    load = slots / (call.w13.shape[0] if call.expert_map is None else len(call.expert_map))
    has_wgmma = all(isinstance(w, Tensor) or w.has_wgmma_kernel for w in (call.w13, call.w2))
    if gpu.arch == tiles.HOPPER and has_wgmma and load > 4 and tokens > 8:
        schedule = Schedule(64 if load <= 16 else 128 if load <= 96 else 256)
        return Choice(schedule, schedule)
    if gpu.arch >= plain_gemm.MIN_ARCH and gpu.arch != tiles.HOPPER and load > 16:
        block = sm80_core.FOR_64_TOKENS if load <= 48 else sm80_core.FOR_128_TOKENS
        return Choice(block, block)
    run = 8 if load < 1 or tokens <= 8 else 16 if load <= 8 else 32
    first, sorts = _tile(gpu, slots, run, call.w13), slots > decode_experts.MOST_UNSORTED_SLOTS
    can_sum = not (sorts or call.segments) and top_k <= experts_down_sum.MOST_CHOICES
    # Where few slots share an expert, reading it twice costs less than a kernel for the sum.
    if can_sum and (tokens == 1 or (tokens <= 4 and load <= 1 / 4)):
        second = experts_down_sum.tile_for(gpu, top_k, call.w2.shape[2])
        return Choice(first, _fitted(gpu, second), sorts=False, sums=True)
    return Choice(first, _tile(gpu, slots, run, call.w2), sorts)


def _aligned(x: Tensor) -> Tensor:
    is_fit = x.stride(1) == 1 and operands.is_aligned(x) and 0 < x.stride(0) < 2**30
    return x if is_fit else x.clone(memory_format=torch.contiguous_format)


def _dense(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype or tensor.dtype).contiguous()


def prepare(device: int | None, call: Experts, choice: Choice | None = None) -> Fill:
    """Compiles and loads what the choice needs. A device of None is the CPU."""
    if device is None:
        return experts_cpu.fill
    choice = choice or choose(devices.gpu(device), call)
    routing, run_rows = expert_operands.routing_of(call), choice.first.tokens
    _, hidden, inner = call.w2.shape
    sort = experts_sort.prepare(device, routing, run_rows) if choice.sorts else None
    most_runs = experts_sort.most_runs(routing, run_rows) if sort else routing.slots

    def prepare_gemm(projection: Projection, how: How) -> Callable[..., None]:
        if isinstance(how, Tile):
            return decode_experts.prepare(device, projection, routing, most_runs, how)
        if isinstance(how, Block):
            return sm80_experts.prepare(device, projection, routing, most_runs, how)
        return sm90_experts.prepare(device, projection, routing, most_runs, how)

    x, between = _aligned(call.x), call.x.new_empty((routing.slots, inner), device="meta")
    up = Projection(x, call.w13, call.w13_bias, call.activation)
    down = Projection(between, call.w2, call.w2_bias, None)
    spread = add_up = None
    if isinstance(choice.first, Schedule) and choice.first.spreads:
        spread = experts_spread.prepare(device, routing, x)
        up = up._replace(x=between.new_empty((routing.slots, hidden)))
    first = prepare_gemm(up, choice.first)
    if choice.sums and isinstance(choice.second, Tile):
        second = experts_down_sum.prepare(device, down, routing, choice.second, call.scale)
    elif call.segments:
        second = prepare_gemm(down, choice.second)
        add_up = experts_tree.prepare(device, routing, call)
    else:
        second = prepare_gemm(down, choice.second)
        add_up = experts_sum.prepare(device, routing, x, call.scale)
    # One allocation holds the results of both GEMMs, and the sort's tables.
    sizes = [between.nbytes, routing.slots * hidden * x.itemsize]
    sizes += experts_sort.table_bytes(routing, run_rows)
    *offsets, scratch_bytes = itertools.accumulate(
        (ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0
    )

    def fill(out: Tensor, call: Experts) -> None:
        # Any copy comes before the first launch: later kernels read these without waiting.
        x, ids = _aligned(call.x), call.topk_ids.contiguous()
        weights = call.topk_weights.float().contiguous()
        expert_map = _dense(call.expert_map, torch.int32)
        w13_bias, w2_bias = _dense(call.w13_bias), _dense(call.w2_bias)
        scratch = x.new_empty(scratch_bytes, dtype=torch.uint8)
        start = scratch.data_ptr()
        activated, rows, *tables = [start + offset for offset in offsets]
        route = ids.data_ptr(), address_of(expert_map), *(tables if sort else [0] * len(tables))
        if sort:
            sort(*route)
        if spread:  # Where the second GEMM's results will be.
            spread(*route, x.data_ptr(), rows)
        inputs, w2 = rows if spread else x.data_ptr(), weight_addresses(call.w2)
        first(*route, inputs, address_of(w13_bias), activated, *weight_addresses(call.w13))
        if add_up:
            second(*route, activated, address_of(w2_bias), rows, *w2)
            add_up(*route, weights.data_ptr(), rows, out.data_ptr())
        else:
            second(*route, activated, address_of(w2_bias), out.data_ptr(), *w2, weights.data_ptr())

    return fill


def choices(gpu: Gpu, call: Experts) -> dict[Choice, Experts]:
    """All that any batch takes, each with the smallest such batch."""
    found: dict[Choice, Experts] = {}
    for tokens in _BATCHES:
        x = call.x.new_empty((tokens, call.x.shape[1]), device="meta")
        ids = call.topk_ids.new_empty((tokens, call.topk_ids.shape[1]), device="meta")
        batch = call._replace(x=x, topk_ids=ids)
        found.setdefault(choose(gpu, batch), batch)
    return found


def preload(call: Experts) -> None:
    """Compiles what these experts will need at any batch size, so that no request waits for it."""
    if (device := devices.index_of(call.x)) is not None:
        for choice, batch in choices(devices.gpu(device), call).items():
            prepare(device, batch, choice)
