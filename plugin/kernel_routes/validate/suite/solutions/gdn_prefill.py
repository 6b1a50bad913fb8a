"""The gated delta rule over whole sequences. Each kernel gets a copy of its states."""

import torch
from torch import Tensor

from kernel_routes.validate.suite.solutions.operands import dense


def flashinfer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    states: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    # It takes the decay itself, where the engines pass its logarithm.
    q, k, v, decay, beta, state, cu_seqlens = dense(
        q, k, v, g.exp(), beta, states[slots], cu_seqlens
    )
    out, final = chunk_gated_delta_rule(
        q=q,
        k=k,
        v=v,
        g=decay,
        beta=beta,
        scale=scale,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=cu_seqlens,
        use_qk_l2norm_in_kernel=True,
        output_state=torch.empty_like(state),
    )
    return out, final


def sglang_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    states: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule

    state, cu_seqlens = dense(states[slots], cu_seqlens)
    out, *_ = chunk_gated_delta_rule(
        *(x[None] for x in dense(q, k, v, g, beta)),
        scale=scale,
        initial_state=state,
        initial_state_indices=torch.arange(len(state), dtype=torch.int32, device=q.device),
        cu_seqlens=cu_seqlens,
        use_qk_l2norm_in_kernel=True,
    )
    return out[0], state


def vllm_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    states: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor]:
    from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule

    state, cu_seqlens = dense(states[slots], cu_seqlens)
    out, final = chunk_gated_delta_rule(
        *(x[None] for x in dense(q, k, v, g, beta)),
        scale=scale,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=cu_seqlens,
        use_qk_l2norm_in_kernel=True,
    )
    return out[0], final
