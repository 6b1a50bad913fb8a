"""The head and the log-softmax as one step, which holds only a band of the logits at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_routes.ops import gradients
from kernel_routes.ops.linear import gemms
from kernel_routes.ops.log_softmax import normalized, normalizers
from kernel_routes.transformers.sampling import Sampling, restricted

MOST_LOGITS = 1 << 26
_BAND_STEP = 128  # Bands of whole steps keep the GEMMs on their fast kernels.


class Settings(NamedTuple):
    sampling: Sampling
    fp32: bool  # Whether the logits stay in FP32, or are rounded to the model's type.
    has_entropy: bool


def _logits(x: Tensor, weight: Tensor, settings: Settings) -> Tensor:
    (logits,) = gemms(x, [weight], fp32=[settings.fp32])
    if settings.sampling.temperature == 1:
        return logits
    # On a GPU, torch would multiply by the reciprocal of a plain number.
    return logits / x.new_full((1,), settings.sampling.temperature, dtype=torch.float32)


def _of_logprobs(kept: Tensor, by: Tensor, columns: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of a band of logits. `columns` has the targets, counted from its start."""
    probabilities = normalized(kept, by).exp_()
    is_here = (columns >= 0) & (columns < kept.shape[1])
    probabilities.scatter_add_(1, columns * is_here, -is_here.float())
    return probabilities.mul_(-gradient)


def _of_entropy(logits: Tensor, by: Tensor, entropy: Tensor, gradient: Tensor) -> Tensor:
    logprobs = normalized(logits, by)
    probabilities = logprobs.exp()
    return logprobs.add_(entropy).mul_(probabilities).mul_(-gradient)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        candidates: Tensor | None,
        settings: Settings,
    ) -> tuple[Tensor, Tensor]:
        """Works in bands of tokens, since a normalizer needs a whole row."""
        sampling = settings.sampling
        chosen = x.new_empty((len(x), 1), dtype=torch.float32)
        entropy = torch.zeros_like(chosen)
        cutoffs = torch.empty_like(chosen) if sampling.has_cutoff and candidates is None else None
        by_kept = x.new_empty((len(x), 2), dtype=torch.float32)
        by_all = torch.empty_like(by_kept)
        step = max(1, MOST_LOGITS // len(weight))
        for start in range(0, len(x), step):
            band = slice(start, start + step)
            logits = _logits(x[band], weight, settings)
            if cutoffs is not None:
                cutoffs[band] = sampling.cutoffs(logits)
            limits = (None if each is None else each[band] for each in (cutoffs, candidates))
            kept = restricted(logits, 0, sampling, targets[band], *limits)
            chosen[band] = logits.gather(1, targets[band])
            by_kept[band] = normalizers(kept)
            if settings.has_entropy:
                by_all[band] = by_kept[band] if kept is logits else normalizers(logits)
                logprobs = normalized(logits, by_all[band])
                entropy[band] = -logprobs.exp().mul_(logprobs).sum(1, keepdim=True)
        ctx.save_for_backward(x, weight, targets, candidates, cutoffs, by_kept, by_all, entropy)
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        return normalized(chosen, by_kept), entropy

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """Works in bands of the vocabulary, so that the weight's gradient is rounded only once."""
        x, weight, targets, candidates, cutoffs, by_kept, by_all, entropy = ctx.saved_tensors
        sampling = ctx.settings.sampling
        if of_logprobs is None:
            of_logprobs = torch.zeros_like(entropy)
        of_logprobs = of_logprobs / sampling.temperature
        if of_entropy is not None:
            of_entropy = of_entropy / sampling.temperature
        grad_x = torch.zeros_like(x, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        step = max(1, MOST_LOGITS // max(1, len(x)) // _BAND_STEP) * _BAND_STEP
        for start in range(0, len(weight), step):
            rows = weight[start : start + step]
            logits = _logits(x, rows, ctx.settings)
            kept = restricted(logits, start, sampling, targets, cutoffs, candidates)
            grad_logits = _of_logprobs(kept, by_kept, targets - start, of_logprobs)
            if of_entropy is not None:
                grad_logits += _of_entropy(logits, by_all, entropy, of_entropy)
            grad_logits = grad_logits.to(x.dtype)
            grad_x += gemms(grad_logits, [rows.T], fp32=[True])[0]
            if grad_weight is not None:
                grad_weight[start : start + step] = gradients.sum_over_tokens(grad_logits, x)
        return grad_x.to(x.dtype), grad_weight, None, None, None


def scores(
    x: Tensor, weight: Tensor, targets: Tensor, candidates: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its target, and its entropy. All three are [tokens, 1]."""
    x, weight = gradients.autocast(x), gradients.autocast(weight)
    out: tuple[Tensor, Tensor] = _Scores.apply(x, weight, targets, candidates, settings)
    return out
