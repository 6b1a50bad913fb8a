"""Takes a gated delta net's fused input projections apart."""

from typing import NamedTuple

import torch
from torch import Tensor


class Projections(NamedTuple):
    qkv: Tensor  # [tokens, channels]
    z: Tensor  # The output's gate: [tokens, value heads, head size].
    a: Tensor  # [tokens, value heads]
    b: Tensor


def split(qkvz: Tensor, ba: Tensor, head_size: int) -> Projections:
    """Qwen3.5's: all heads of q, then of k, and so on. The results are views."""
    b, a = ba.chunk(2, dim=1)
    gate_channels = a.shape[1] * head_size
    qkv, z = qkvz.split([qkvz.shape[1] - gate_channels, gate_channels], dim=1)
    return Projections(qkv, z.unflatten(1, (-1, head_size)), a, b)


def split_interleaved(qkvz: Tensor, ba: Tensor, head_size: int) -> Projections:
    """Qwen3-Next's: each key head's q and k, with its value heads' v and z."""
    value_heads = ba.shape[1] // 2
    key_heads = qkvz.shape[1] // (2 * head_size) - value_heads
    group_channels = value_heads // key_heads * head_size
    widths = [head_size, head_size, group_channels, group_channels]
    q, k, v, z = (x.flatten(1) for x in qkvz.unflatten(1, (key_heads, -1)).split(widths, dim=2))
    b, a = (x.flatten(1) for x in ba.unflatten(1, (key_heads, -1)).chunk(2, dim=2))
    return Projections(torch.cat((q, k, v), dim=1), z.unflatten(1, (-1, head_size)), a, b)
