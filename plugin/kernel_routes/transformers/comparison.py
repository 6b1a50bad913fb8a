"""Compares a trainer's first log-probabilities with its server's."""

import torch
from torch import Tensor

from kernel_routes import envs
from kernel_routes.errors import RouteError

# The second batch is the first to follow an update, and so the first in which LoRA shows.
CHECKED_BATCHES = 2
_SOFTMAX_ROUNDING = 1e-4  # The most that two FP32 log-softmaxes of the same logits differ by.
_MODEL_ROUNDING = 0.05  # A 16-bit model's mean difference between two sets of kernels is less.
_ENOUGH_FOR_A_TREND = 16
_VLLMS_FLOOR = -9999  # What its HTTP API reports for NaN and -inf.


def _likely_cause(gaps: Tensor) -> str:
    """`gaps` are the server's log-probabilities less the trainer's."""
    if gaps.abs().max() < _SOFTMAX_ROUNDING:
        return "the logits agree, but the server takes a log-softmax of its own"
    if len(gaps) >= _ENOUGH_FOR_A_TREND and gaps.min() >= 0:
        return (
            "the server's are never lower, so it drew from fewer tokens: by a top-k, top-p, min-p "
            "or mask that the trainer was not given"
        )
    if gaps.abs().mean() < _MODEL_ROUNDING:
        return (
            f"they differ by rounding, so the server runs without {envs.ROUTES.name}=on-policy, "
            "on another kind of GPU or another release, or with another type for its head"
        )
    return (
        "the two differ in more than rounding: in their weights, their config, the temperature or "
        "the token ids"
    )


def _require_numbers(trainers: Tensor, servers: Tensor) -> None:
    in_trainer = int(torch.count_nonzero(~trainers.isfinite()))
    in_server = int(torch.count_nonzero(~servers.isfinite() | (servers == _VLLMS_FLOOR)))
    if in_trainer and in_server:
        sides = "on both sides"
        cause = "the weights have diverged, or the model overflows its type"
    elif in_trainer:
        sides = "in the trainer, but not in the server"
        cause = "the trainer's weights have diverged since the server's last update"
    elif in_server:
        sides = "in the server, but not in the trainer"
        cause = (
            "the server lacks some of the trainer's weights, as after a sleep or a failed update, "
            "or those tokens did not come from it"
        )
    else:
        return
    raise RouteError(
        f"{max(in_trainer, in_server)} of {len(servers)} log-probabilities are NaN or infinite "
        f"{sides}. The likely cause: {cause}."
    )


def require_equal_bits(trainers: Tensor, servers: Tensor) -> None:
    """Raises RouteError, with the likely cause, unless the sampled tokens' scores are the same."""
    if trainers.shape != servers.shape:
        raise ValueError(f"The shapes differ: {list(trainers.shape)} and {list(servers.shape)}.")
    trainers = trainers.detach().flatten().float()
    servers = servers.detach().flatten().to(trainers)
    _require_numbers(trainers, servers)
    differing = int(torch.count_nonzero(trainers != servers))
    if differing:
        gaps = servers - trainers
        raise RouteError(
            f"{differing} of {len(gaps)} log-probabilities differ from the server's, by up to "
            f"{gaps.abs().max():.2g}. The likely cause: {_likely_cause(gaps)}. "
            "kernel_routes.transformers.first_difference names the first op that differs."
        )
