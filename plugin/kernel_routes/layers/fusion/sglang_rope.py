"""rope.py in SGLang. Importing this imports SGLang."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from kernel_routes.layers.attention.sglang_backend import attend_with_rope
from kernel_routes.layers.fusion import rope
from kernel_routes.layers.fusion.rope import Angles, Fusions, UnfusableError, output_of


def _forward(block: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any) -> Tensor:
    qkv = output_of(block.qkv_proj(hidden_states))
    q, k, v = qkv.split_with_sizes((block.q_size, block.kv_size, block.kv_size), 1)
    attended = attend_with_rope(block.attn, q, k, v, positions.long(), forward_batch)
    return output_of(block.o_proj(attended))


def _describe(block: Any) -> tuple[Angles, Callable[..., Any]]:
    if getattr(block.rotary_emb, "_force_native", False):
        raise UnfusableError("--rl-on-policy-target fixes its roundings")
    return rope.engine_angles(block), _forward


def fuse(model: nn.Module, layers: Mapping[str, tuple[nn.Module, Any]]) -> Fusions:
    return rope.fuse(model, layers, rope.Engine(("sglang.srt.models.",), _describe))
