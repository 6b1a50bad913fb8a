"""Top-k and top-p whose candidates depend on nothing but the row's values.

A row keeps every logit from its cutoff up, so ties stay together. Probabilities are summed as
integers, which gives one result in any order, and so in any batch.
"""

import torch
from torch import Tensor

from kernel_routes.kernels import logits as rows

_FIXED_POINT_ONE = 2.0**40  # The sum of eight million probabilities still fits in int64.
_MOST_SORTED = 1 << 25  # A sort's scratch is several times its input.


def _largest(logits: Tensor, count: int) -> Tensor:
    if count < logits.shape[1]:
        return logits.topk(count).values
    return logits.sort(descending=True).values


def _last_in_nucleus(ranked: Tensor, last: Tensor, top_p: Tensor) -> Tensor:
    """The first rank at which the probabilities reach `top_p` of their sum up to rank `last`."""
    shifted = ranked - ranked[:, :1]
    masses = shifted.exp_() if shifted.is_cuda else rows.cpu_exp(shifted)
    sums = masses.mul_(_FIXED_POINT_ONE).long().cumsum_(1)
    needed = (sums.gather(1, last).double() * top_p).ceil().long()
    found = torch.searchsorted(sums, needed).minimum(last)
    return found.where(top_p < 1, last)


def _cutoffs_of_band(logits: Tensor, top_k: Tensor, top_p: Tensor | None, widest: int) -> Tensor:
    ranked = _largest(logits, widest).float()
    last = top_k.long().clamp(max=widest) - 1
    if top_p is not None:
        last = _last_in_nucleus(ranked, last, top_p)
    return ranked.gather(1, last).masked_fill_(top_k > widest, -torch.inf)


def cutoffs(logits: Tensor, top_k: Tensor, top_p: Tensor | None, widest: int) -> Tensor:
    """FP32 [rows, 1]: the least logit that each row keeps, by top-k and then top-p of those k.

    `top_k` is [rows], and is the row's length for no limit. `top_p` is FP32 [rows]. `widest` is the
    largest `top_k` of any row that is truncated: the caller knows it without waiting for the GPU.
    """
    rows.check(logits)
    out = logits.new_empty((len(logits), 1), dtype=torch.float32)
    step = max(1, _MOST_SORTED // logits.shape[1])
    for start in range(0, len(logits), step):
        band = slice(start, start + step)
        band_top_p = None if top_p is None else top_p[band, None]
        out[band] = _cutoffs_of_band(logits[band], top_k[band, None], band_top_p, widest)
    return out
