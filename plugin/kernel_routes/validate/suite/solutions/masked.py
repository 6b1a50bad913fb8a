"""What the adapters to scaled_dot_product_attention share."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kernel_routes.validate.suite.solutions.operands import dense


def sequence_of(tokens: int, cu_seqlens: Tensor) -> Tensor:
    """Each token's sequence, with no host sync."""
    positions = torch.arange(tokens, device=cu_seqlens.device)
    return (positions[:, None] >= cu_seqlens[1:]).sum(1)


def mask_of(listed: Tensor, is_valid: Tensor, keys: int) -> Tensor:
    """[queries, keys], from each query's list of keys."""
    mask = is_valid.new_zeros((len(listed), keys + 1))
    return mask.scatter_(1, listed.long().where(is_valid, keys), True)[:, :keys]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    """Operands and result are [batch, tokens, heads, D]."""
    q, k, v = (x.transpose(1, 2) for x in dense(q, k, v))
    is_grouped = q.shape[1] != k.shape[1]
    out = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=is_grouped)
    return out.transpose(1, 2)
