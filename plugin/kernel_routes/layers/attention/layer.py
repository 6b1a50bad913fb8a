"""A served attention block: what an engine runs between its norm and its residual add."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from kernel_routes.layers import fingerprints, naming
from kernel_routes.layers.fusion.rope import output_of
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.ops import library
from kernel_routes.ops.rope import rope
from kernel_routes.ops.sigmoid_gate import sigmoid_gate

_ATTRIBUTE = "_kernel_routes_attention"


class ServedAttention:
    """Always runs the same steps. The engines' own blocks fuse them by batch and by device."""

    def __init__(
        self, module: Any, heads: int, kv_heads: int, head_size: int, table: Tensor
    ) -> None:
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.is_gated = getattr(module, "attn_output_gate", False)
        self.calls = 0
        self._table = table
        self._key = new_key(self, table.device)
        setattr(module, _ATTRIBUTE, self)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> list[Tensor]:
        self.calls += 1
        return list(rope(q, k, positions, self._table, self.head_size))

    def run(self, module: Any, x: Tensor, positions: Tensor, *for_kernel: Any) -> Tensor:
        if positions.ndim == 2:  # A batch of one, or the three rows of M-RoPE, equal for text.
            positions = positions[0]
        q_heads = 2 * self.heads if self.is_gated else self.heads
        widths = [n * self.head_size for n in (q_heads, self.kv_heads, self.kv_heads)]
        q, k, v = output_of(module.qkv_proj(x)).split(widths, dim=1)
        fingerprints.note(module, positions=positions, q_proj=q, k_proj=k, v_proj=v)
        if self.is_gated:
            q, gate = q.unflatten(1, (self.heads, 2, self.head_size)).unbind(2)
        if hasattr(module, "q_norm"):
            q = module.q_norm(q.view(-1, self.heads, self.head_size)).flatten(1)
            k = module.k_norm(k.unflatten(1, (self.kv_heads, self.head_size))).flatten(1)
        if torch.compiler.is_compiling():
            q, k = _OP(q, k, positions, self._key)
        else:
            q, k = self.rotate(q, k, positions)
        fingerprints.note(module, q_rope=q, k_rope=k)
        out = module.attn(q, k, v, *for_kernel)
        if self.is_gated:
            out = sigmoid_gate(out.view(gate.shape), gate).flatten(1)
        return output_of(module.o_proj(out))


def find(module: Any) -> ServedAttention:
    served: ServedAttention = getattr(module, _ATTRIBUTE)
    return served


def serve(
    module: Any, forward: Any, heads: int, kv_heads: int, head_size: int, table: Tensor
) -> ServedAttention:
    method = "self_attention" if naming.is_own_attention(module) else "forward"
    setattr(module, method, MethodType(forward, module))
    return ServedAttention(module, heads, kv_heads, head_size, table)


def _outputs(q: Tensor, k: Tensor, positions: Tensor, key: Tensor) -> list[Tensor]:
    return [q.new_empty(q.shape), k.new_empty(k.shape)]


_OP = library.register(
    "routed_rope", lambda q, k, positions, key: layer_of(key).rotate(q, k, positions), _outputs
)
