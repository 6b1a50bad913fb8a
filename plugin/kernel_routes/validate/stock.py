"""The engines' own kernels, for benchmarks that run where an engine is installed."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
