"""Full attention within each clip of a packed batch."""

import torch
from torch import Tensor

from kernel_routes.validate.suite.solutions import masked
from kernel_routes.validate.suite.solutions.operands import dense


def sdpa(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float, longest: int) -> Tensor:
    clip = masked.sequence_of(len(q), starts)
    return masked.attend(q[None], k[None], v[None], clip[:, None] == clip, scale)[0]


def sglang_triton(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float, longest: int
) -> Tensor:
    from sglang.kernels.ops.attention.prefill_attention import context_attention_fwd

    q, k, v, starts = dense(q, k, v, starts)
    out = torch.empty_like(q)
    context_attention_fwd(
        q, k, v, out, starts, starts.diff(), longest, is_causal=False, sm_scale=scale
    )
    return out


def vllm_triton(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float, longest: int
) -> Tensor:
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    q, k, v, starts = dense(q, k, v, starts)
    out = torch.empty_like(q)
    context_attention_fwd(
        q, k, v, out, starts, starts.diff(), longest, is_causal=False, softmax_scale=scale
    )
    return out
