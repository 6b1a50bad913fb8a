"""The engines' own kernels, for benchmarks that run where an engine is installed."""

import contextlib
import functools
import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # Takes x, and the router's weights and ids.


def vllm_invariant_linear() -> dict[str, Callable[..., Tensor]]:
    """By name, vLLM's batch-invariant product with its tuned table on; or nothing."""
    try:
        module = importlib.import_module("vllm.model_executor.determinism.batch_invariant")
    except ImportError:
        return {}
    module.resolve_tuned_matmul_configs()
    return {"vLLM invariant": module.linear_batch_invariant}


def vllm_topk(rows: int, k: int, device: torch.device) -> Callable[[Tensor, Tensor], None] | None:
    """Takes scores and lengths. vLLM chooses between its kernels as it does in decode."""
    try:
        module = importlib.import_module("vllm.models.qwen4_exp.nvidia.ops.qsa_indexer")
    except ImportError:
        return None
    out = torch.empty((rows, k), dtype=torch.int32, device=device)
    workspace = torch.empty(module._TOPK_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    return lambda scores, lengths: module._topk(
        scores, lengths, k, 1, out, workspace, "auto", False
    )


def sglang_kernel(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"sglang.kernels.ops.{module}"), name)
    except ImportError:
        return None


@functools.cache
def _start_sglang() -> tempfile.TemporaryDirectory[str]:
    """Its experts ask for a server's settings and process groups. These are of one rank."""
    from sglang.srt import distributed, runtime_context
    from sglang.srt.server_args import ServerArgs

    ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    runtime_context.publish(ServerArgs(model_path="dummy"), role="scheduler", ranks=ranks)
    folder = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, f"file://{folder.name}/store", 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    return folder


def _vllm_experts(w13: Tensor, w2: Tensor, _: int) -> Experts:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return lambda x, weights, ids: fused_experts(x, w13, w2, weights, ids)


def _sglang_experts(w13: Tensor, w2: Tensor, top_k: int) -> Experts:
    from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_experts
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    _start_sglang()
    config = MoeRunnerConfig(len(w13), len(w13), top_k=top_k, inplace=False)
    return lambda x, *routing: fused_experts(x, w13, w2, StandardTopKOutput(*routing, None), config)


def triton_experts(w13: Tensor, w2: Tensor, top_k: int) -> dict[str, Experts]:
    """By name, those of the engines that are installed, with the tiles that each would choose."""
    found = {}
    for name, bind in (("vLLM Triton", _vllm_experts), ("SGLang Triton", _sglang_experts)):
        with contextlib.suppress(ImportError):
            found[name] = bind(w13, w2, top_k)
    return found
