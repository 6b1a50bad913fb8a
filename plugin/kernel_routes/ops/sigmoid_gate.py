"""x * sigmoid(gate), rounded where Transformers rounds, in any batch and under torch.compile."""

import torch
from torch import Tensor

from kernel_routes.ops import library


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    # On the CPU, the last bit of a sigmoid in FP32 depends on the value's place in its tensor.
    share = gate.double().sigmoid().to(gate.dtype) if gate.is_cpu else gate.sigmoid()
    return (x * share).contiguous()


def _output(x: Tensor, gate: Tensor) -> Tensor:
    return x.new_empty(x.shape)


_OP = library.register("sigmoid_gate", _gated, _output)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """The gate has x's type, and broadcasts to its shape. There are gradients in eager mode."""
    # The compiler would fuse the two steps, and drop the rounding between them.
    out: Tensor = _OP(x, gate) if torch.compiler.is_compiling() else _gated(x, gate)
    return out
