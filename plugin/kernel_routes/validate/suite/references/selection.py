"""Selections, by stable sorts, so that a tie goes to the lower index."""

import torch
from torch import Tensor


def offset_topk(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor) -> Tensor:
    out = torch.full((len(score), topk), -1, dtype=torch.int32)
    for row, values in enumerate(score.cpu()):
        start = int(row_starts[row])
        values = values[start : start + int(lengths[row])].double()
        # An ascending sort puts NaN last, and takes -0.0 and 0.0 as equal.
        best = (-values).sort(stable=True).indices[:topk]
        out[row, : len(best)] = best.sort().values
    return out.to(score.device)


def leading_topk(score: Tensor, lengths: Tensor, topk: int) -> Tensor:
    return offset_topk(score, lengths.cpu(), topk, torch.zeros(len(score), dtype=torch.int32))


def moe_routing(
    hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    logits = gating_output.double()
    experts = (0.0 - logits).sort(stable=True).indices[:, :topk]
    shares = (logits - logits.amax(1, keepdim=True)).exp()
    chosen = shares.gather(1, experts)
    total = (chosen if renormalize else shares).sum(1, keepdim=True)
    return (chosen / total).float(), experts.int()
