"""Attention within a sliding window on a grid of frames, rows and columns."""

import torch
from torch import Tensor

from kernel_routes.validate.suite.solutions import masked
from kernel_routes.validate.suite.solutions.operands import dense


def _axis_mask(extent: int, size: int, is_causal: bool, device: torch.device) -> Tensor:
    at = torch.arange(extent, device=device)
    first = at - size + 1 if is_causal else (at - size // 2).clamp(0, max(0, extent - size))
    past_first = at - first[:, None]
    return (past_first >= 0) & (past_first < size)


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, frames: int, rows: int, columns: int, is_causal: bool
) -> Tensor:
    mask = _axis_mask(q.shape[1], frames, is_causal, q.device)
    for extent, size in zip(q.shape[2:4], (rows, columns), strict=True):
        mask = torch.kron(mask, _axis_mask(extent, size, False, q.device))
    return masked.attend(q.flatten(1, 3), k.flatten(1, 3), v.flatten(1, 3), mask).reshape(q.shape)


def sglang_flex(
    q: Tensor, k: Tensor, v: Tensor, frames: int, rows: int, columns: int, is_causal: bool
) -> Tensor:
    from sglang.multimodal_gen.runtime.models.vaes.flux3_neighborhood_attention import (
        neighborhood_attention,
    )

    out: Tensor = neighborhood_attention(
        *dense(q, k, v), kernel_size=[frames, rows, columns], is_causal=[is_causal, False, False]
    )
    return out


def natten(
    q: Tensor, k: Tensor, v: Tensor, frames: int, rows: int, columns: int, is_causal: bool
) -> Tensor:
    from natten.functional import na3d

    # NATTEN refuses a window wider than the grid, which sees the same keys as one just as wide.
    window = tuple(map(min, (frames, rows, columns), q.shape[1:4]))
    out: Tensor = na3d(*dense(q, k, v), kernel_size=window, is_causal=(is_causal, False, False))
    return out
