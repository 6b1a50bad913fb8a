"""One step of the gated delta rule. Every kernel updates a state in place, so each gets a copy."""

import torch
from torch import Tensor

from kernel_routes.validate.suite.solutions.operands import dense


def flashinfer(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    states: Tensor,
    slots: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    A_log, dt_bias, state = dense(A_log, dt_bias, states[slots])
    a, q, k, v, b = (x[:, None] for x in dense(a, q, k, v, b))
    out, state = gated_delta_rule_decode_pretranspose(
        q=q,
        k=k,
        v=v,
        state=state,
        A_log=A_log,
        a=a,
        dt_bias=dt_bias,
        b=b,
        scale=scale,
        use_qk_l2norm=True,
    )
    return out[:, 0], state


def sglang_triton(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    states: Tensor,
    slots: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
        fused_sigmoid_gating_delta_rule_update,
    )

    A_log, a, dt_bias, q, k, v, b, state = dense(A_log, a, dt_bias, q, k, v, b, states[slots])
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    out = fused_sigmoid_gating_delta_rule_update(
        A_log=A_log,
        a=a,
        dt_bias=dt_bias,
        softplus_beta=1.0,
        softplus_threshold=20.0,
        q=q[None],
        k=k[None],
        v=v[None],
        b=b,
        initial_state_source=state,
        initial_state_indices=starts[:-1],
        scale=scale,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=starts,
    )
    return out[0], state


def vllm_triton(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    states: Tensor,
    slots: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import (
        fused_sigmoid_gating_delta_rule_update,
    )

    A_log, a, dt_bias, q, k, v, b, state = dense(A_log, a, dt_bias, q, k, v, b, states[slots])
    out, state = fused_sigmoid_gating_delta_rule_update(
        A_log=A_log,
        a=a,
        b=b,
        dt_bias=dt_bias,
        q=q[None],
        k=k[None],
        v=v[None],
        scale=scale,
        initial_state=state,
        inplace_final_state=False,
        cu_seqlens=torch.arange(len(q) + 1, dtype=torch.int32, device=q.device),
        use_qk_l2norm_in_kernel=True,
    )
    return out[0], state
