"""DeepSeek V4's sparse prefill, where one latent serves as both key and value."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernel_routes.validate.suite.solutions import masked
from kernel_routes.validate.suite.solutions.operands import dense


def sdpa(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, sink: Tensor, lengths: Tensor
) -> Tensor:
    """The sink is one more key, of zeros, whose logit comes from the mask."""
    listed = indices[:, 0]
    is_counted = torch.arange(listed.shape[1], device=q.device) < lengths[:, None]
    mask = masked.mask_of(listed, is_counted & (listed >= 0) & (listed < len(kv)), len(kv))
    bias = pad(mask.float().log(), (0, 1)).repeat(len(sink), 1, 1)
    bias[:, :, -1] = sink[:, None]
    # In FP32, since the mask takes the queries' type and the sink must not be rounded.
    latents = pad(kv.float(), (0, 0, 0, 0, 0, 1))[None]
    return masked.attend(q[None].float(), latents, latents, bias, scale)[0].to(q.dtype)


def flash_mla(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, sink: Tensor, lengths: Tensor
) -> Tensor:
    from flash_mla import flash_mla_sparse_fwd

    q, kv, indices, sink, lengths = dense(q, kv, indices, sink, lengths)
    results = flash_mla_sparse_fwd(q, kv, indices, scale, attn_sink=sink, topk_length=lengths)
    out: Tensor = results[0]
    return out


def vllm_flash_mla(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, sink: Tensor, lengths: Tensor
) -> Tensor:
    import vllm._flashmla_C  # noqa: F401  # It registers the ops, and some builds lack it.
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    q, kv, indices, sink, lengths = dense(q, kv, indices, sink, lengths)
    results = flash_mla_sparse_fwd(q, kv, indices, scale, attn_sink=sink, topk_length=lengths)
    out: Tensor = results[0]
    return out
