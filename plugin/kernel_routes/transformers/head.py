"""The head and the log-softmax as one step, which holds only a band of the logits at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.ops import gradients
from kernel_routes.ops.linear import gemms
from kernel_routes.ops.log_softmax import normalized, normalizers

MOST_LOGITS = 1 << 26
_BAND_STEP = 128  # Bands of whole steps keep the GEMMs on their fast kernels.


def _logits(x: Tensor, weight: Tensor, temperature: float) -> Tensor:
    (logits,) = gemms(x, [weight])
    if temperature == 1:
        return logits
    # On a GPU, torch would multiply by the reciprocal of a plain number.
    return logits / x.new_full((1,), temperature, dtype=torch.float32)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Works in bands of tokens, since a normalizer needs a whole row."""
        chosen = x.new_empty((len(x), 1), dtype=torch.float32)
        row_normalizers = x.new_empty((len(x), 2), dtype=torch.float32)
        step = max(1, MOST_LOGITS // len(weight))
        for start in range(0, len(x), step):
            band = slice(start, start + step)
            logits = _logits(x[band], weight, temperature)
            chosen[band] = logits.gather(1, targets[band])
            row_normalizers[band] = normalizers(logits)
        ctx.save_for_backward(x, weight, targets, row_normalizers)
        ctx.temperature = temperature
        return normalized(chosen, row_normalizers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Works in bands of the vocabulary, so that the weight's gradient is rounded only once."""
        x, weight, targets, row_normalizers = ctx.saved_tensors
        grad_x = torch.zeros_like(x, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        step = max(1, MOST_LOGITS // max(1, len(x)) // _BAND_STEP) * _BAND_STEP
        for start in range(0, len(weight), step):
            rows = weight[start : start + step]
            columns = targets - start
            probabilities = normalized(_logits(x, rows, ctx.temperature), row_normalizers).exp_()
            is_here = (columns >= 0) & (columns < len(rows))
            probabilities.scatter_add_(1, columns * is_here, -is_here.float())
            grad_logits = probabilities.mul_(-gradient / ctx.temperature).to(x.dtype)
            grad_x += gemms(grad_logits, [rows.T], fp32=[True])[0]
            if grad_weight is not None:
                grad_weight[start : start + step] = gradients.sum_over_tokens(grad_logits, x)
        return grad_x.to(x.dtype), grad_weight, None, None


def scores(x: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Each row's FP32 log-probability of its target. Both are [tokens, 1]."""
    x, weight = gradients.autocast(x), gradients.autocast(weight)
    out: Tensor = _Scores.apply(x, weight, targets, temperature)
    return out
