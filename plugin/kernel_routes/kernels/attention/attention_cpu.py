"""Causal attention on the CPU, with the same bits in decode, in a chunk and in a whole prompt."""

import torch
from torch import Tensor

from kernel_routes.kernels.gemm.summation import padded_tree_sum
from kernel_routes.kernels.logits import cpu_exp

_MOST_TERMS = 1 << 20


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """One sequence, as [tokens, heads, head size]. The queries are those of its last tokens."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    chunk_tokens = max(1, _MOST_TERMS // max(1, k.numel()))
    outs = []
    end = len(k) - len(q)
    for queries in q.split(chunk_tokens):
        start = end
        end += len(queries)
        # [keys, queries, heads]. A later key's weight is zero, which leaves each tree as it is.
        scores = padded_tree_sum((k[:end, None] * queries).movedim(3, 0)) * scale
        is_later = torch.arange(end)[:, None] > torch.arange(start, end)
        scores.masked_fill_(is_later[..., None], -torch.inf)
        weights = cpu_exp(scores - scores.amax(0))[..., None]
        outs.append(padded_tree_sum(weights * v[:end, None]) / padded_tree_sum(weights))
    return torch.cat(outs).to(q.dtype)
