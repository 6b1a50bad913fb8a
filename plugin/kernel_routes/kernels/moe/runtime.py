"""Compiles and loads the experts' kernels that `heuristics` chooses, for a call or ahead of any."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.kernels import operands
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
    heuristics,
    sm80_experts,
    sm90_experts,
    sm90_prefill_experts,
)
from kernel_routes.kernels.moe.expert_operands import Experts, Projection, weight_addresses
from kernel_routes.kernels.moe.heuristics import Choice, GemmConfig
from kernel_routes.kernels.operands import address_of
from kernel_routes.tiles import Tile, ceil_div

Fill = Callable[[Tensor, Experts], None]
_ALIGNMENT = 256


def _aligned(x: Tensor) -> Tensor:
    is_fit = x.stride(1) == 1 and operands.is_aligned(x) and 0 < x.stride(0) < 2**30
    return x if is_fit else x.clone(memory_format=torch.contiguous_format)


def _dense(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype or tensor.dtype).contiguous()


def prepare(device: int | None, call: Experts, choice: Choice | None = None) -> Fill:
    """Compiles and loads what the choice needs. A device of None is the CPU."""
    if device is None:
        return experts_cpu.fill
    choice = choice or heuristics.choose(devices.gpu(device), call)
    routing = expert_operands.routing_of(call)
    run_rows = choice.first.tokens
    _, hidden, inner = call.w2.shape
    sort = experts_sort.prepare(device, routing, run_rows) if choice.sorts else None
    most_runs = experts_sort.most_runs(routing, run_rows) if sort else routing.slots

    def prepare_gemm(projection: Projection, config: GemmConfig) -> Callable[..., None]:
        if isinstance(config, Tile):
            return decode_experts.prepare(device, projection, routing, most_runs, config)
        if isinstance(config, Block):
            return sm80_experts.prepare(device, projection, routing, most_runs, config)
        if isinstance(config, sm90_prefill_experts.Schedule):
            return sm90_prefill_experts.prepare(device, projection, routing, most_runs, config)
        return sm90_experts.prepare(device, projection, routing, most_runs, config)

    x = _aligned(call.x)
    between = call.x.new_empty((routing.slots, inner), device="meta")
    up = Projection(x, call.w13, call.w13_bias, call.activation)
    down = Projection(between, call.w2, call.w2_bias, None)
    spread = reduce = None
    if isinstance(choice.first, sm90_experts.Schedule) and choice.first.spreads:
        spread = experts_spread.prepare(device, routing, x)
        up = up._replace(x=between.new_empty((routing.slots, hidden)))
    first = prepare_gemm(up, choice.first)
    if choice.sums and isinstance(choice.second, Tile):
        second = experts_down_sum.prepare(device, down, routing, choice.second, call.scale)
    elif call.segments:
        second = prepare_gemm(down, choice.second)
        reduce = experts_tree.prepare(device, routing, call)
    else:
        second = prepare_gemm(down, choice.second)
        reduce = experts_sum.prepare(device, routing, x, call.scale)
    # One allocation holds the results of both GEMMs, and the sort's tables.
    sizes = [between.nbytes, routing.slots * hidden * x.itemsize]
    sizes += experts_sort.table_bytes(routing, run_rows)
    offsets = []
    scratch_bytes = 0
    for size in sizes:
        offsets.append(scratch_bytes)
        scratch_bytes += ceil_div(size, _ALIGNMENT) * _ALIGNMENT

    def fill(out: Tensor, call: Experts) -> None:
        # Any copy comes before the first launch: later kernels read these without waiting.
        x = _aligned(call.x)
        ids = call.topk_ids.contiguous()
        weights = call.topk_weights.float().contiguous()
        expert_map = _dense(call.expert_map, torch.int32)
        w13_bias, w2_bias = _dense(call.w13_bias), _dense(call.w2_bias)
        scratch = x.new_empty(scratch_bytes, dtype=torch.uint8)
        start = scratch.data_ptr()
        activated, rows, *tables = [start + offset for offset in offsets]
        if not sort:
            tables = [0] * len(tables)
        route = ids.data_ptr(), address_of(expert_map), *tables
        if sort:
            sort(*route)
        if spread:  # It borrows the memory of the second GEMM's results.
            spread(*route, x.data_ptr(), rows)
        inputs = rows if spread else x.data_ptr()
        w2 = weight_addresses(call.w2)
        first(*route, inputs, address_of(w13_bias), activated, *weight_addresses(call.w13))
        if reduce:
            second(*route, activated, address_of(w2_bias), rows, *w2)
            reduce(*route, weights.data_ptr(), rows, out.data_ptr())
        else:
            second(*route, activated, address_of(w2_bias), out.data_ptr(), *w2, weights.data_ptr())

    return fill


def preload(call: Experts) -> None:
    """Compiles what these experts will need at any batch size, so that no request waits for it."""
    device = devices.index_of(call.x)
    if device is None:
        return
    for choice, batch in heuristics.choices(devices.gpu(device), call).items():
        prepare(device, batch, choice)
