"""The engines' own kernels, for benchmarks that run where an engine is installed."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor


def vllm_invariant_linear() -> dict[str, Callable[..., Tensor]]:
    """By name, vLLM's batch-invariant product with its tuned table on; or nothing."""
    try:
        module = importlib.import_module("vllm.model_executor.determinism.batch_invariant")
    except ImportError:
        return {}
    module.resolve_tuned_matmul_configs()
    return {"vLLM invariant": module.linear_batch_invariant}


def sglang_kernel(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"sglang.kernels.ops.{module}"), name)
    except ImportError:
        return None
