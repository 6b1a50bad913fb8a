"""The gated delta rule over whole sequences."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes.validate.suite.solutions.gdn_inputs import Sequences


def _keywords(batch: Sequences) -> dict[str, Any]:
    """Those that all three kernels take."""
    return {
        "scale": batch.scale,
        "initial_state": batch.state,
        "cu_seqlens": batch.cu_seqlens,
        "use_qk_l2norm_in_kernel": True,
    }


def _as_one_row(batch: Sequences) -> list[Tensor]:
    return [x[None] for x in (batch.q, batch.k, batch.v, batch.g, batch.beta)]


def flashinfer(*inputs: Any) -> tuple[Tensor, Tensor]:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    batch = Sequences.of(inputs)
    out, final = chunk_gated_delta_rule(
        q=batch.q,
        k=batch.k,
        v=batch.v,
        g=batch.g.exp(),  # It takes the decay itself, where the engines pass its logarithm.
        beta=batch.beta,
        output_final_state=True,
        output_state=torch.empty_like(batch.state),
        **_keywords(batch),
    )
    return out, final


def sglang_triton(*inputs: Any) -> tuple[Tensor, Tensor]:
    from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule

    batch = Sequences.of(inputs)
    slots = torch.arange(len(batch.state), dtype=torch.int32, device=batch.q.device)
    out, *_ = chunk_gated_delta_rule(
        *_as_one_row(batch), initial_state_indices=slots, **_keywords(batch)
    )
    return out[0], batch.state


def vllm_triton(*inputs: Any) -> tuple[Tensor, Tensor]:
    from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule

    batch = Sequences.of(inputs)
    out, final = chunk_gated_delta_rule(
        *_as_one_row(batch), output_final_state=True, **_keywords(batch)
    )
    return out[0], final
