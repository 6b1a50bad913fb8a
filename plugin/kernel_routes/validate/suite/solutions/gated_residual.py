"""Qwen3.8-Flash-Next's gated residual, which has four streams."""

from torch import Tensor
from torch.nn.functional import linear, silu

from kernel_routes import ops
from kernel_routes.validate.suite.solutions.linear import vllm_invariant as invariant_linear
from kernel_routes.validate.suite.solutions.operands import dense

STREAMS = 4
_ROWS_PAST_RANK = 16  # vLLM's joined weight ends in the injection's rows and padding.


def gated(xn: Tensor, w_down: Tensor, w_up: Tensor) -> Tensor:
    lowrank, _ = ops.gated_residual_down(xn, w_down, STREAMS)
    return ops.gated_residual_mix(lowrank, xn, w_up, STREAMS)


def cublas(xn: Tensor, w_down: Tensor, w_up: Tensor) -> Tensor:
    gate = linear(silu(linear(xn, w_down) / STREAMS), w_up).sigmoid()
    return (gate * xn).reshape(len(xn), STREAMS, -1).mean(1)


def sglang_fused(xn: Tensor, w_down: Tensor, w_up: Tensor) -> Tensor:
    from sglang.kernels.ops.gemm.hc_mix import fused_hc_mix

    if len(xn) > 16 or xn.shape[1] % 2048:
        raise NotImplementedError("SGLang fuses up to 16 tokens, of a multiple of 2048 columns")
    out: Tensor = fused_hc_mix(*dense(xn, w_down, w_up), STREAMS, xn.shape[1] // STREAMS)
    return out


def vllm_invariant(xn: Tensor, w_down: Tensor, w_up: Tensor) -> Tensor:
    from vllm.models.qwen4_exp.nvidia.ops.hc import hc_gate_mix, hc_silu

    gate = invariant_linear(hc_silu(invariant_linear(xn, w_down), STREAMS), w_up)
    out: Tensor = hc_gate_mix(*dense(xn, gate), STREAMS)
    return out


def gated_down(xn: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    rank = len(weight) - _ROWS_PAST_RANK
    return ops.gated_residual_down(xn, weight, STREAMS, rank, round_sums=True)


def cublas_down(xn: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    sums = linear(xn, weight)
    return silu(sums[:, :-_ROWS_PAST_RANK] / STREAMS), sums[:, -_ROWS_PAST_RANK:][:, :STREAMS]
