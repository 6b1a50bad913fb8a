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
from kernel_routes.kernels import (
    expert_operands,
    experts,
    experts_cpu,
    experts_hopper,
    experts_sort,
    experts_sum,
    experts_tree,
    experts_wide,
    gemm,
    operands,
    wide_core,
)
from kernel_routes.kernels.expert_operands import Experts, Projection, weight_addresses
from kernel_routes.kernels.experts_hopper import Schedule
from kernel_routes.kernels.operands import address_of
from kernel_routes.kernels.wide_core import Block
from kernel_routes.tiles import Gpu, Tile, ceil_div

Fill = Callable[[Tensor, Experts], None]
How = Tile | Schedule | Block  # Which also says by which kernel.
_ALIGNMENT = 256
# Between them, these batches take every kernel that any batch takes.
_BATCHES = (*range(1, 64), *(round(2 ** (step / 4)) for step in range(24, 81)))


class Choice(NamedTuple):
    """Both products take runs of the same number of tokens."""

    first: How
    second: How
    sorts: bool = True


def _tile(gpu: Gpu, tokens: int, run: int, columns: int) -> Tile:
    """One warp walks all of K, so a long walk needs many warps with deep rings."""
    is_long = run == 8 and columns >= 2048
    row_tiles, stages = (1, 6 if tokens <= 2 and columns == 2048 else 8) if is_long else (2, 3)
    tile = Tile(row_tiles, run, stages, segments=experts.HALVES)
    return tile if gpu.arch == tiles.HOPPER else tiles.fitted(gpu, tile)


def choose(gpu: Gpu, call: Experts) -> Choice:
    tokens, top_k = call.topk_ids.shape
    # Under an expert map, most slots belong to other ranks.
    load = tokens * top_k / (call.w13.shape[0] if call.expert_map is None else len(call.expert_map))
    has_wgmma = all(isinstance(w, Tensor) or w.has_wgmma_kernel for w in (call.w13, call.w2))
    if gpu.arch == tiles.HOPPER and has_wgmma and load > 2 and tokens > 8:
        schedule = Schedule(64 if load <= 16 else 128 if load <= 96 else 256)
        return Choice(schedule, schedule)
    if gpu.arch >= gemm.MIN_ARCH and gpu.arch != tiles.HOPPER and load > 16:
        block = wide_core.FOR_64_TOKENS if load <= 48 else wide_core.FOR_128_TOKENS
        return Choice(block, block)
    run = 8 if load <= 4 or tokens <= 8 else 16 if load <= 8 else 32
    first, second = (_tile(gpu, tokens, run, w.shape[2]) for w in (call.w13, call.w2))
    # Where few slots share an expert, reading it twice costs less than the sort.
    return Choice(first, second, sorts=tokens > 1 and load > 1 / 8)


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

    def prepare_product(projection: Projection, how: How) -> Callable[..., None]:
        if isinstance(how, Tile):
            return experts.prepare(device, projection, routing, most_runs, how)
        if isinstance(how, Block):
            return experts_wide.prepare(device, projection, routing, most_runs, how)
        return experts_hopper.prepare(device, projection, routing, most_runs, how)

    x, between = _aligned(call.x), call.x.new_empty((routing.slots, inner), device="meta")
    first = prepare_product(Projection(x, call.w13, call.w13_bias, call.activation), choice.first)
    second = prepare_product(Projection(between, call.w2, call.w2_bias, None), choice.second)
    if call.segments:
        add_up = experts_tree.prepare(device, routing, call)
    else:
        add_up = experts_sum.prepare(device, routing, x, call.scale)
    # One allocation holds the results of both products, and the sort's tables.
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
        first(*route, x.data_ptr(), address_of(w13_bias), activated, *weight_addresses(call.w13))
        second(*route, activated, address_of(w2_bias), rows, *weight_addresses(call.w2))
        add_up(*route, weights.data_ptr(), rows, out.data_ptr())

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
