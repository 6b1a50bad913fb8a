"""A served gate that no linear route takes, and the op through which a graph reaches it."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes.kernels.gemm import runtime
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.ops import deterministic_linear, library
from kernel_routes.tiles import SEGMENTS


class ServedGate:
    """Replaces the module's forward. An FP32 weight is held in the model's type from now on."""

    def __init__(self, module: Any, dtype: torch.dtype, *, returns_bias: bool) -> None:
        self.module = module
        self.calls = 0
        self.gives_fp32 = module.weight.dtype == torch.float32
        self._returns_bias = returns_bias
        self._key = new_key(self, module.weight.device)
        module.weight.data = module.weight.data.to(dtype)
        module.forward = self.forward
        runtime.preload(module.weight, SEGMENTS, fp32=self.gives_fp32)

    def run(self, x: Tensor) -> Tensor:
        self.calls += 1
        out_dtype = torch.float32 if self.gives_fp32 else None
        return deterministic_linear(x, self.module.weight.detach(), out_dtype=out_dtype)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        if torch.compiler.is_compiling():
            logits = _OP(x, self._key, self.module.weight.shape[0], self.gives_fp32)
        else:
            logits = self.run(x)
        return (logits, None) if self._returns_bias else logits


def _output(x: Tensor, key: Tensor, rows: int, fp32: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows), dtype=torch.float32 if fp32 else x.dtype)


_OP = library.register("routed_gate", lambda x, key, *_: layer_of(key).run(x), _output)
