"""A served layer of experts, and the op through which an engine's graph reaches it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernel_routes.kernels.moe import runtime
from kernel_routes.kernels.moe.expert_operands import Activation, Experts
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.layers.linear.ranks import EngineTransport
from kernel_routes.ops import collectives, deterministic_experts, fused_experts, library
from kernel_routes.tiles import SEGMENTS
from kernel_routes.weights.entry import FreedEntry

PARAMETERS = ("w13_weight", "w2_weight")  # Both engines' names.
_ATTRIBUTE = "_kernel_routes_experts"


@dataclass(frozen=True)
class ExpertLayer:
    """What an engine says of one of its layers."""

    name: str
    module: Any
    unsupported_reason: str | None
    top_k: int = 1
    activation: Activation = field(default_factory=Activation)
    scale: float = 1.0
    # The op's argument -> the module's attribute, which an update may rebind.
    tensors: Mapping[str, str] = field(default_factory=dict)


class ServedExperts:
    def __init__(self, layer: ExpertLayer) -> None:
        self.layer = layer
        self.calls = 0
        self.scale = layer.scale
        self.shards: int | None = None  # As for deterministic_experts. None sums in slot order.
        self.transport: EngineTransport | None = None  # Reduces the ranks' sums in a fixed order.
        self.gives_total = False  # On every rank. Otherwise the engine's all-reduce follows.
        self.entries = [FreedEntry(layer.name, layer.module, name) for name in PARAMETERS]
        self._scalars: dict[str, Any] = layer.activation._asdict()
        self._scalars["activation"] = self._scalars.pop("name")
        self._key = new_key(self, self.entries[0].weight.device)
        setattr(layer.module, _ATTRIBUTE, self)

    def _operands(self) -> dict[str, Any]:
        w13, w2 = (entry.current() or entry.weight for entry in self.entries)
        operands = {"w13": w13, "w2": w2}
        for argument, attribute in self.layer.tensors.items():
            operands[argument] = getattr(self.layer.module, attribute)
        return operands

    def preload(self) -> None:
        w2 = self.entries[1].weight
        x = torch.empty(1, w2.shape[1], dtype=w2.dtype, device=w2.device)
        ids = x.new_empty((1, self.layer.top_k), dtype=torch.int32)
        batch: dict[str, Any] = {"x": x, "topk_weights": ids.float(), "topk_ids": ids}
        call = Experts(**batch, **self._operands(), activation=self.layer.activation)
        runtime.preload(call._replace(segments=SEGMENTS if self.shards else 0))

    def run(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        self.calls += 1
        operands = self._operands() | self._scalars
        operands |= {"topk_weights": topk_weights, "topk_ids": topk_ids, "scale": self.scale}
        if self.transport is None:
            op = deterministic_experts if self.shards else fused_experts
            return op(x, **operands)
        partial = deterministic_experts(x, **operands, shards=self.shards)
        total = collectives.all_reduce(partial, self.transport, x.dtype)
        return total if self.gives_total else self.transport.share_of(total)

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            out: Tensor = _OP(x, self._key, topk_weights, topk_ids)
            return out
        return self.run(x, topk_weights, topk_ids)


def find(module: Any) -> ServedExperts | None:
    served: ServedExperts | None = getattr(module, _ATTRIBUTE, None)
    return served


def _output(x: Tensor, key: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    return x.new_empty(x.shape)


_OP = library.register(
    "routed_experts", lambda x, key, *routing: layer_of(key).run(x, *routing), _output
)
