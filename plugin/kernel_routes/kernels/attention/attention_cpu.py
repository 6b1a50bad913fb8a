"""Causal attention on the CPU, with the same bits in decode, in a chunk and in a whole prompt.

A query's maximum is that of all its scores, and each sum is a tree over the keys' positions.
"""

import torch
from torch import Tensor

from kernel_routes.kernels.attention.paged_attention import NO_WINDOW
from kernel_routes.kernels.gemm.summation import padded_tree_sum
from kernel_routes.kernels.logits import cpu_exp

_MOST_TERMS = 1 << 20


def _sum_by_position(terms: Tensor, first_position: int) -> Tensor:
    """Zeros at either end change nothing, so a query's sum is the same among any others."""
    while len(terms) > 2:
        if first_position % 2:
            terms = torch.cat((torch.zeros_like(terms[:1]), terms))
        pairs = terms[0:-1:2] + terms[1::2]
        terms = torch.cat((pairs, terms[-1:])) if len(terms) % 2 else pairs
        first_position //= 2
    return padded_tree_sum(terms)


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float) -> Tensor:
    """[keys, queries, KV heads, group]. With the head first, each add reads adjacent memory."""
    queries = q.float().unflatten(1, (k.shape[1], -1)).movedim(3, 0).contiguous()
    keys = k.float().permute(2, 1, 0).contiguous()
    products = queries[..., None] * keys[:, None, :, None]
    scores = padded_tree_sum(products).movedim(3, 0).contiguous() * scale
    if softcap:
        scores = (softcap * torch.tanh(scores.double() / softcap)).float()
    return scores


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int = NO_WINDOW,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    first_position: int = 0,
) -> tuple[Tensor, Tensor]:
    """One sequence, as [tokens, heads, head size]. The queries are those of its last tokens.

    Returns the output, and the log-sum-exp of each token's and head's scores without the sink.
    """
    out = torch.zeros_like(q)
    logsumexp = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    query_terms = q.shape[1] * q.shape[2] * min(len(k), window)
    chunk_tokens = max(1, _MOST_TERMS // max(1, query_terms))
    offset = len(k) - len(q)  # From a query's index to its own key's.
    for start in range(max(-offset, 0), len(q), chunk_tokens):
        end = min(start + chunk_tokens, len(q))
        first_key = max(start + offset - window + 1, 0)
        keys = slice(first_key, end + offset)
        scores = _scores(q[start:end], k[keys], scale, softcap)
        own_keys = torch.arange(start + offset, end + offset, device=q.device)
        distances = own_keys - torch.arange(keys.start, keys.stop, device=q.device)[:, None]
        is_hidden = (distances < 0) | (distances >= window)
        scores.masked_fill_(is_hidden[..., None, None], -torch.inf)

        maximum = scores.amax(0)
        weights = cpu_exp(scores - maximum)
        position = first_position + first_key
        sums = _sum_by_position(weights[..., None] * v[keys, None, :, None].float(), position)
        weight_sum = _sum_by_position(weights, position)
        logsumexp[start:end] = (maximum + weight_sum.log()).flatten(1)
        if sinks is not None:  # A sink is one more key, whose value is zero.
            weight_sum += cpu_exp(sinks.float().view(maximum.shape[1:]) - maximum)
        out[start:end] = (sums / weight_sum[..., None]).flatten(1, 2)
    return out, logsumexp
