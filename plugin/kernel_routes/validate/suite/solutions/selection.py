"""Top-k for the QSA indexer, and MoE routing."""

import torch
from torch import Tensor

from kernel_routes import ops
from kernel_routes.validate.suite.solutions.operands import dense


def exact(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    return ops.topk(score, lengths, topk, row_starts)


def sglang_topk(
    score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    from sglang.kernels.ops.attention.fast_topk import _FAST_TOPK_SUPPORTED_K, fast_topk

    if topk not in _FAST_TOPK_SUPPORTED_K:
        raise NotImplementedError(f"SGLang has no kernel for k = {topk}")
    out: Tensor = fast_topk(score, lengths, topk, row_starts)
    return out


def vllm_topk(score: Tensor, lengths: Tensor, topk: int) -> Tensor:
    """vLLM chooses between its kernels as it does in decode."""
    from vllm.models.qwen4_exp.nvidia.ops.qsa_indexer import _TOPK_WORKSPACE_BYTES, _topk

    out = lengths.new_empty((len(score), topk))
    workspace = score.new_empty(_TOPK_WORKSPACE_BYTES, dtype=torch.uint8)
    _topk(score, lengths, topk, 1, out, workspace, "auto", False)
    return out


def torch_routing(
    hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    logits, experts = gating_output.topk(topk)
    weights = logits.softmax(1) if renormalize else gating_output.softmax(1).gather(1, experts)
    return weights, experts.int()


def deterministic_routing(
    hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    return ops.deterministic_routing(gating_output, topk, renormalize)


def sglang_routing(
    hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    """The kernel under `fused_topk`, whose own module needs a running server's settings."""
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    weights, experts = moe_fused_gate(
        *dense(gating_output), None, topk, scoring_func="softmax", renormalize=renormalize
    )
    return weights, experts


def vllm_routing(
    hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    weights, experts, _ = fused_topk(hidden_states, *dense(gating_output), topk, renormalize)
    return weights, experts
