"""Products with weights, in float64, rounded once."""

import torch
from torch import Tensor

STREAMS = 4


def _product(x: Tensor, weight: Tensor) -> Tensor:
    # In bands, since a whole weight in float64 may not fit.
    return torch.cat([x.double() @ band.double().T for band in weight.split(8192)], dim=1)


def _silu(x: Tensor) -> Tensor:
    return x / (1 + torch.exp(-x))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_product(x, weight) + (0 if bias is None else bias.double())).to(x.dtype)


def aux_projections(
    x: Tensor, compressor: Tensor, indexer: Tensor, heads: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _product(x, compressor).float(), _product(x, indexer).float(), linear(x, heads)


def ffn(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return _product(_silu(_product(x, gate)) * _product(x, up), down).to(x.dtype)


def gated_down(xn: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    sums, rank = _product(xn, weight), len(weight) - 16
    return _silu(sums[:, :rank] / STREAMS).to(xn.dtype), sums[:, rank : rank + STREAMS].to(xn.dtype)


def gated_residual(xn: Tensor, w_down: Tensor, w_up: Tensor) -> Tensor:
    logits = _product(_silu(_product(xn, w_down) / STREAMS), w_up)
    gated = xn.double() / (1 + torch.exp(-logits))
    return gated.reshape(len(xn), STREAMS, -1).mean(1).to(xn.dtype)


def experts(x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    out = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        is_chosen = topk_ids == expert
        tokens, shares = is_chosen.any(1), torch.where(is_chosen, topk_weights.double(), 0).sum(1)
        gate, up = _product(x[tokens], w13[expert]).chunk(2, dim=1)
        out[tokens] += shares[tokens, None] * _product(_silu(gate) * up, w2[expert])
    return out.to(x.dtype)
