"""A served router, and the op through which an engine's graph reaches it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.kernels.logits import DTYPES
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.ops import deterministic_routing, library, routing, sigmoid_routing
from kernel_routes.routes.deterministic_experts import self_tests


@dataclass(frozen=True)
class Softmax:
    """A plain softmax and top k."""

    experts: int
    top_k: int
    renormalize: bool

    def unsupported_reason(self) -> str | None:
        return routing.unsupported_reason(self.experts, self.top_k)

    def self_test(self) -> SelfTest:
        return SelfTest(self_tests.routings, (self.experts, self.top_k, self.renormalize))

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return deterministic_routing(logits, self.top_k, self.renormalize)


@dataclass(frozen=True)
class Sigmoid:
    """GLM's grouped, biased sigmoid. Its weights include the block's scaling factor."""

    experts: int
    settings: sigmoid_routing.Settings
    gate: Any  # It holds the bias, which an update may rebind.

    def unsupported_reason(self) -> str | None:
        return sigmoid_routing.unsupported_reason(self.experts, self.settings)

    def self_test(self) -> SelfTest:
        return SelfTest(self_tests.sigmoid_routings, (self.experts, *self.settings))

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        bias = self.gate.e_score_correction_bias.detach()
        return sigmoid_routing.sigmoid_routing(logits, bias, self.settings)


@dataclass(frozen=True)
class Router:
    rule: Softmax | Sigmoid
    replace_by: Callable[["ServedRouter"], object]


class ServedRouter:
    def __init__(self, rule: Softmax | Sigmoid, top_k: int, device: torch.device) -> None:
        self.rule = rule
        self.calls = 0
        self._top_k = top_k
        self._key = new_key(self, device)
        for dtype in DTYPES:  # Compiles the kernel, whatever the gate will give.
            rule(self._key.new_zeros((1, rule.experts), dtype=dtype))

    def run(self, logits: Tensor) -> list[Tensor]:
        self.calls += 1
        return list(self.rule(logits))

    def __call__(self, gating_output: Tensor, **_: object) -> tuple[Tensor, Tensor]:
        """SGLang passes its own settings too, by keyword."""
        if torch.compiler.is_compiling():
            weights, ids = _OP(gating_output, self._key, self._top_k)
        else:
            weights, ids = self.run(gating_output)
        return weights, ids


def _outputs(logits: Tensor, key: Tensor, top_k: int) -> list[Tensor]:
    return routing.outputs(logits, top_k, True)


_OP = library.register("routed_routing", lambda logits, key, _: layer_of(key).run(logits), _outputs)
