"""What our expert kernels are compared with: torch, and the installed engines' own kernels."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from kernel_routes.kernels.moe.expert_operands import Activation
from kernel_routes.kernels.moe.experts_cpu import activate

Call = Callable[[], Tensor]
Experts = Callable[[Tensor, Tensor, Tensor], Call]  # Takes x, and the router's weights and ids.
# Tokens and outputs of a tile. They span the sizes that FlashInfer's own tuner tries.
_FLASHINFER_TILES = ((64, 64), (64, 128), (128, 128), (128, 256))


def by_torch(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    activation: Activation | None = None,
) -> Tensor:
    """The reference, in x's type. It rounds where both engines' Triton kernels round."""
    wide = torch.promote_types(x.dtype, torch.float32)
    out = torch.zeros_like(x, dtype=wide)
    for expert in range(len(w13)):
        sums = linear(x, w13[expert].to(x.dtype)).to(wide)
        gate, up = sums.chunk(2, dim=1)
        inner = activate(sums, activation) if activation else silu(gate) * up
        inner = inner.to(x.dtype).to(wide)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        out += (share * linear(inner, w2[expert].to(wide))).to(x.dtype)
    return out.to(x.dtype)


@functools.cache
def _start_sglang() -> tempfile.TemporaryDirectory[str]:
    """SGLang's experts need a server's settings and process groups, so this makes one rank's."""
    from sglang.srt import distributed, runtime_context
    from sglang.srt.server_args import ServerArgs

    ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    runtime_context.publish(ServerArgs(model_path="dummy"), role="scheduler", ranks=ranks)
    folder = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, f"file://{folder.name}/store", 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    return folder


def _vllm(w13: Tensor, w2: Tensor) -> Experts:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return lambda x, weights, ids: partial(fused_experts, x, w13, w2, weights, ids)


def _sglang(w13: Tensor, w2: Tensor, *, is_running: bool = False) -> Experts:
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_experts
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    if not is_running:
        _start_sglang()

    def bind(x: Tensor, weights: Tensor, ids: Tensor) -> Call:
        config = MoeRunnerConfig(len(w13), len(w13), top_k=ids.shape[1], inplace=False)
        return partial(fused_experts, x, w13, w2, StandardTopKOutput(weights, ids, None), config)

    return bind


IN_A_SERVER: dict[str, Callable[[Tensor, Tensor], Experts]] = {
    "vllm": _vllm,
    "sglang": partial(_sglang, is_running=True),
}


def triton(w13: Tensor, w2: Tensor) -> dict[str, Experts]:
    """By name, the whole op of each engine that is installed, with the tiles that it chooses."""
    if not w2.is_cuda:
        return {}
    found = {}
    for name, make in (("vLLM Triton", _vllm), ("SGLang Triton", _sglang)):
        with contextlib.suppress(ImportError):
            found[name] = make(w13, w2)
    return found


def _tile_tables(ids: Tensor, tile_tokens: int) -> list[Tensor]:
    """As FlashInfer's sort: each tile's expert and end, each row's slot, and how many tiles."""
    flat = ids.flatten().cpu()
    tiles = []
    slots: list[int] = []
    for expert in flat.unique().tolist():
        for part in (flat == expert).nonzero().flatten().split(tile_tokens):
            tiles.append((expert, len(slots) + len(part)))
            padding = [-1] * (tile_tokens - len(part))
            slots += part.tolist() + padding
    tile_experts, tile_ends = zip(*tiles, strict=True)
    tables = (tile_experts, tile_ends, slots, [len(tiles)])
    return [torch.tensor(table, dtype=torch.int32, device=ids.device) for table in tables]


def flashinfer_gemms(w13: Tensor, w2: Tensor) -> list[Experts]:
    """vLLM's default on Hopper, at several tiles, if it is installed.

    These leave out its sort and its weighted sum, so a call gives a row for each slot.
    """
    try:
        from flashinfer.fused_moe.cute_dsl import (
            sm90_contiguous_gather_grouped_gemm_act_fusion as first,
        )
        from flashinfer.fused_moe.cute_dsl.sm90_contiguous_grouped_gemm_finalize_fusion import (
            sm90_contiguous_grouped_gemm_finalize_fusion as multiply_down,
        )
    except ImportError:
        return []
    if w2.shape[2] % 32:
        return []
    multiply_up = first.sm90_contiguous_gather_grouped_gemm_act_fusion
    reordered = first.interleave_up_gate_sm90(w13)

    def bind(tile: tuple[int, int], x: Tensor, weights: Tensor, ids: Tensor) -> Call:
        tables = _tile_tables(ids, tile[0])
        options = {"topk": ids.shape[1], "tile_shape_mn": tile}
        # Without this grouping, an expert with many tiles is read once for each.
        together = 8 if ids.numel() > 2 * tile[0] * len(w2) else 1
        up_options = options | {"permuted_m": len(tables[2]), "swizzle_size": together}

        def call() -> Tensor:
            inner = multiply_up(x, reordered, *tables, **up_options)
            rows = x.new_empty(ids.numel(), x.shape[1])
            multiply_down(inner, w2, *tables, weights, rows, use_fused_finalize=False, **options)
            return rows

        return call

    return [partial(bind, tile) for tile in _FLASHINFER_TILES]
