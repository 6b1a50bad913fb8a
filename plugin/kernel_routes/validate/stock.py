"""The engines' own kernels, for benchmarks that run where an engine is installed."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def vllm_invariant_linear() -> dict[str, Callable[..., Tensor]]:
    """By name, vLLM's batch-invariant GEMM with its tuned table on; or nothing."""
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


class Glue(NamedTuple):
    """The two kernels that run between a layer's GEMMs."""

    add_norm: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # x, residual, weight
    activate: Callable[[Tensor], Tensor]


def _glue_of(add_norm: Callable[..., Any], activate: Callable[..., Any], eps: float) -> Glue:
    """From a norm that works in place, and an activation that takes its output and then x."""

    def in_place(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        add_norm(x, residual, weight, eps)
        return x, residual

    def into_new(x: Tensor) -> Tensor:
        out = x.new_empty((len(x), x.shape[1] // 2))
        activate(out, x)
        return out

    return Glue(in_place, into_new)


def glue(eps: float) -> dict[str, Glue]:
    """Each installed engine's norm and activation, by the engine's name."""
    found = {}
    with contextlib.suppress(ImportError):
        add_norm = importlib.import_module("vllm._custom_ops").fused_add_rms_norm
        found["vLLM"] = _glue_of(add_norm, torch.ops._C.silu_and_mul, eps)
    with contextlib.suppress(ImportError):
        add_norm = importlib.import_module("sglang.srt.layers.layernorm").fused_add_rmsnorm
        activate = importlib.import_module("sglang.srt.layers.activation").silu_and_mul
        found["SGLang"] = _glue_of(add_norm, lambda out, x: activate(x, out), eps)
    return found


def sglang_kernel(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"sglang.kernels.ops.{module}"), name)
    except ImportError:
        return None
