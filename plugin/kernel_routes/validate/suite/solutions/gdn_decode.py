"""One step of the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes.validate.suite.solutions.gdn_inputs import Step


def flashinfer(*inputs: Any) -> tuple[Tensor, Tensor]:
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    step = Step.of(inputs)
    out, state = gated_delta_rule_decode_pretranspose(
        q=step.q[:, None],
        k=step.k[:, None],
        v=step.v[:, None],
        state=step.state,
        A_log=step.a_log,
        a=step.a[:, None],
        dt_bias=step.dt_bias,
        b=step.b[:, None],
        scale=step.scale,
        use_qk_l2norm=True,
    )
    return out[:, 0], state


def _triton_arguments(step: Step) -> dict[str, Any]:
    """Those that both engines' kernels take."""
    return {
        "A_log": step.a_log,
        "a": step.a,
        "b": step.b,
        "dt_bias": step.dt_bias,
        "q": step.q[None],
        "k": step.k[None],
        "v": step.v[None],
        "scale": step.scale,
        "cu_seqlens": torch.arange(len(step.q) + 1, dtype=torch.int32, device=step.q.device),
        "use_qk_l2norm_in_kernel": True,
    }


def sglang_triton(*inputs: Any) -> tuple[Tensor, Tensor]:
    from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
        fused_sigmoid_gating_delta_rule_update,
    )

    step = Step.of(inputs)
    arguments = _triton_arguments(step)
    out = fused_sigmoid_gating_delta_rule_update(
        **arguments,
        softplus_beta=1.0,
        softplus_threshold=20.0,
        initial_state_source=step.state,
        initial_state_indices=arguments["cu_seqlens"][:-1],
    )
    return out[0], step.state


def vllm_triton(*inputs: Any) -> tuple[Tensor, Tensor]:
    from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import (
        fused_sigmoid_gating_delta_rule_update,
    )

    step = Step.of(inputs)
    out, state = fused_sigmoid_gating_delta_rule_update(
        **_triton_arguments(step), initial_state=step.state, inplace_final_state=False
    )
    return out[0], state
