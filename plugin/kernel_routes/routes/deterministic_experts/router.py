"""A served router, and the op through which an engine's graph reaches it."""

import torch
from torch import Tensor

from kernel_routes.kernels.logits import DTYPES
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.ops import deterministic_routing, library, routing


class ServedRouter:
    def __init__(self, experts: int, top_k: int, renormalize: bool, device: torch.device) -> None:
        self.settings = (top_k, renormalize)
        self.calls = 0
        self._key = new_key(self, device)
        for dtype in DTYPES:  # Compiles the kernel, whatever the gate will give.
            deterministic_routing(self._key.new_zeros((1, experts), dtype=dtype), top_k)

    def run(self, logits: Tensor) -> list[Tensor]:
        self.calls += 1
        return list(deterministic_routing(logits, *self.settings))

    def __call__(self, gating_output: Tensor, **_: object) -> tuple[Tensor, Tensor]:
        """SGLang passes its own settings too, by keyword."""
        if torch.compiler.is_compiling():
            weights, ids = _OP(gating_output, self._key, self.settings[0])
        else:
            weights, ids = self.run(gating_output)
        return weights, ids


def _outputs(logits: Tensor, key: Tensor, top_k: int) -> list[Tensor]:
    return routing.outputs(logits, top_k, True)


_OP = library.register("routed_routing", lambda logits, key, _: layer_of(key).run(logits), _outputs)
