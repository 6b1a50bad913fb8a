"""Chooses the experts' kernels from the batch, the experts' shape and format, and the GPU.

All of them keep one order of summation, so the choice never changes a bit. Nothing here compiles
or launches: `runtime` prepares what was chosen.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from kernel_routes import tiles
from kernel_routes.kernels.gemm import plain_gemm, sm80_core
from kernel_routes.kernels.moe import (
    decode_experts,
    experts_down_sum,
    sm90_experts,
    sm90_prefill_experts,
)
from kernel_routes.kernels.moe.expert_operands import Experts
from kernel_routes.kernels.operands import Weight
from kernel_routes.tiles import Gpu, Tile

Sm90Schedule = sm90_experts.Schedule | sm90_prefill_experts.Schedule
# The type says which kernel: `decode_experts`, that of the schedule's module, or `sm80_experts`.
GemmConfig = Tile | Sm90Schedule | sm80_core.Block
# Between them, these batches take every kernel that any batch takes.
_BATCHES = (*range(1, 64), *(round(2 ** (step / 4)) for step in range(24, 81)))


class Choice(NamedTuple):
    """Both GEMMs take runs of the same number of tokens."""

    first: GemmConfig
    second: GemmConfig
    sorts: bool = True
    sums: bool = False  # The second GEMM also adds up each token's slots.


def _fitted(gpu: Gpu, tile: Tile) -> Tile:
    return tile if gpu.arch == tiles.HOPPER else tiles.fitted(gpu, tile)


def _decode_tile(gpu: Gpu, slots: int, run_tokens: int, weight: Weight) -> Tile:
    """One warp walks all of K, so a long K needs many warps with deep rings."""
    _, rows, columns = weight.shape
    if run_tokens == 8 and columns >= 2048:
        # A multiprocessor holds four blocks of 8 stages, or six of 6, which may spare a wave.
        blocks = slots * rows / (decode_experts.HALVES * tiles.TILE_ROWS * gpu.multiprocessors)
        row_tiles = 1
        stages = 6 if 4 < blocks <= 6 else 8
    else:
        row_tiles = 2
        stages = 4 if run_tokens == 16 and columns >= 2048 else 3
    return _fitted(gpu, Tile(row_tiles, run_tokens, stages, segments=decode_experts.HALVES))


def down_sum_tile(gpu: Gpu, top_k: int, columns: int) -> Tile:
    """Short rows take a short ring, which leaves room to start beside the first GEMM."""
    tile = Tile(1, tiles.TOKEN_COUNTS[0], 1, segments=top_k)
    fitting_stages = (gpu.shared_bytes - top_k * experts_down_sum.SHARE_BYTES) // tile.shared_bytes
    return replace(tile, stages=min(fitting_stages, 8 if columns >= 2048 else 4))


def _choose_for_decode(gpu: Gpu, call: Experts, slots_per_expert: float) -> Choice:
    tokens, top_k = call.topk_ids.shape
    slots = tokens * top_k
    if slots_per_expert < 1 or tokens <= 8 or (1 < slots_per_expert <= 2 and tokens <= 16):
        run_tokens = 8
    elif slots_per_expert <= 8:
        run_tokens = 16
    else:
        run_tokens = 32
    first = _decode_tile(gpu, slots, run_tokens, call.w13)
    sorts = slots > decode_experts.MOST_UNSORTED_SLOTS
    can_sum = not sorts and not call.segments and top_k <= experts_down_sum.MOST_CHOICES
    # Where few slots share an expert, reading it twice costs less than a kernel for the sum.
    if can_sum and (tokens == 1 or (tokens <= 4 and slots_per_expert <= 1 / 4)):
        second = down_sum_tile(gpu, top_k, call.w2.shape[2])
        return Choice(first, _fitted(gpu, second), sorts=False, sums=True)
    return Choice(first, _decode_tile(gpu, slots, run_tokens, call.w2), sorts)


def _sm90_schedule(call: Experts, slots_per_expert: float) -> Sm90Schedule:
    if slots_per_expert <= 16:
        return sm90_experts.Schedule(64)
    is_packed = not isinstance(call.w13, Tensor) and not isinstance(call.w2, Tensor)
    # Each tile gathers its run anew, so long runs on wide experts are better spread out once.
    gathers_well = slots_per_expert <= 128 or call.w2.shape[2] <= 1024
    if is_packed and slots_per_expert >= 24 and gathers_well:
        return sm90_prefill_experts.Schedule()
    return sm90_experts.Schedule(128 if slots_per_expert <= 96 else 256)


def choose(gpu: Gpu, call: Experts) -> Choice:
    tokens, top_k = call.topk_ids.shape
    # Under an expert map, most slots belong to other ranks.
    experts = call.w13.shape[0] if call.expert_map is None else len(call.expert_map)
    slots_per_expert = tokens * top_k / experts
    has_wgmma = all(isinstance(w, Tensor) or w.has_wgmma_kernel for w in (call.w13, call.w2))
    # The decode kernel reads a popular expert once for each run. In a small batch on many experts,
    # that is a small share of all that it reads.
    most_slots_per_expert = 8 if tokens <= 64 and experts >= 64 else 4
    is_decode = tokens <= 8 or slots_per_expert <= most_slots_per_expert
    if gpu.arch == tiles.HOPPER and has_wgmma and not is_decode:
        schedule = _sm90_schedule(call, slots_per_expert)
        return Choice(schedule, schedule)
    if gpu.arch >= plain_gemm.MIN_ARCH and gpu.arch != tiles.HOPPER and slots_per_expert > 16:
        block = sm80_core.FOR_64_TOKENS if slots_per_expert <= 48 else sm80_core.FOR_128_TOKENS
        return Choice(block, block)
    return _choose_for_decode(gpu, call, slots_per_expert)


def choices(gpu: Gpu, call: Experts) -> dict[Choice, Experts]:
    """Every choice that any batch gets, each with the smallest such batch."""
    found: dict[Choice, Experts] = {}
    for tokens in _BATCHES:
        x = call.x.new_empty((tokens, call.x.shape[1]), device="meta")
        ids = call.topk_ids.new_empty((tokens, call.topk_ids.shape[1]), device="meta")
        batch = call._replace(x=x, topk_ids=ids)
        found.setdefault(choose(gpu, batch), batch)
    return found
