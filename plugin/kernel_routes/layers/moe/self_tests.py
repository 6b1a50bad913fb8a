"""The self-check of the experts' routes: every kernel that a layer's batches will take."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from kernel_routes.autotune import expert_routing, scratch, self_check, stock_experts
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.cuda import device as devices
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels.moe import heuristics, runtime
from kernel_routes.kernels.moe.expert_operands import Activation, Experts
from kernel_routes.layers.moe.layer import ExpertLayer
from kernel_routes.tiles import Gpu

# The kernels are chosen for the real sizes, and then run on fewer and narrower experts.
_MOST_EXPERTS = 16
_MOST_HIDDEN = 1024
_MOST_INNER = 640
_MOST_TOKENS = 600
_CPU_TOKENS = 3  # The CPU has one path for any batch.


def _like(held: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(held, Tensor):
        return held.new_empty(shape, device="meta")
    return dataclasses.replace(held, shape=shape)


def _batches(gpu: Gpu, call: Experts) -> dict[Any, int]:
    """The tokens to try each choice with."""
    found = heuristics.choices(gpu, call)
    return {choice: min(len(batch.x), _MOST_TOKENS) for choice, batch in found.items()}


def _layer(
    device: torch.device,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    top_k: int,
    mapped_ids: int,
    activation: Activation,
    is_packed: bool,
    segments: int,
) -> None:
    experts = min(shape[0], _MOST_EXPERTS)
    hidden = scratch.cut(shape[1], _MOST_HIDDEN)
    inner = scratch.cut(shape[2], _MOST_INNER)
    sizes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    plain = [scratch.weight(device, dtype, *size) for size in sizes]
    w13, w2 = (
        self_check.stored(PackedWeight, w, keep_original=False) if is_packed else w for w in plain
    )
    index = devices.index_of(plain[0])
    batches = {None: _CPU_TOKENS}
    if index is not None:
        x = torch.empty((1, shape[1]), dtype=dtype, device="meta")
        ids = x.new_empty((1, top_k), dtype=torch.int32)
        weights = _like(w13, (shape[0], 2 * shape[2], shape[1])), _like(w2, shape)
        expert_map = ids.new_empty(mapped_ids) if mapped_ids else None
        real = Experts(x, *weights, ids.float(), ids, expert_map, segments=segments)
        batches = _batches(devices.gpu(index), real)
    for choice, tokens in batches.items():
        x = scratch.values(device, dtype, tokens, hidden)
        routing = expert_routing.sample(tokens, experts, min(top_k, experts), device)
        call = Experts(x, w13, w2, *routing, activation=activation, segments=segments)
        fill = runtime.prepare(index, call, choice)
        out = torch.full_like(x, math.nan)
        fill(out, call)
        stock = stock_experts.by_torch(x, plain[0], plain[1], *routing, activation)
        what = f"experts of {shape[2]} x {shape[1]} at {tokens} tokens"
        if choice:
            what += f" ({choice})"
        self_check.require_close(what, out, stock)


def of(layer: ExpertLayer, *, is_packed: bool, segments: int = 0) -> SelfTest:
    w2 = layer.module.w2_weight
    attribute = layer.tensors.get("expert_map")
    expert_map = getattr(layer.module, attribute) if attribute else None
    mapped_ids = 0 if expert_map is None else len(expert_map)
    sizes = tuple(w2.shape), w2.dtype, layer.top_k, mapped_ids
    return SelfTest(_layer, (*sizes, layer.activation, is_packed, segments))
