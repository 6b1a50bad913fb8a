"""One layer under deterministic-linear, and the op through which an engine's graph reaches it."""

from typing import Any

import torch
from torch import Tensor

from kernel_routes.comm.transport import Transport
from kernel_routes.engines import packed_layer
from kernel_routes.engines.layer_keys import LayerKeys
from kernel_routes.ops import PackedWeight, collectives, join_partials, library, product

_ATTRIBUTE = "_kernel_routes_deterministic"
_keys: LayerKeys["DeterministicLayer"] = LayerKeys()


class EngineTransport(Transport):
    """Gathers through the engine's own collective, which it has made safe in CUDA graphs."""

    def __init__(self, coordinator: Any) -> None:
        super().__init__(coordinator.device_group)
        self._coordinator = coordinator

    def can_exchange(self) -> bool:
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def gather(self, x: Tensor) -> Tensor:
        gathered: Tensor = self._coordinator.all_gather(x.contiguous(), dim=0)
        return gathered.view(self.size, *x.shape)


class DeterministicLayer:
    def __init__(self, name: str, module: Any, transport: Transport | None) -> None:
        """`transport` joins the ranks that share this layer's K, if any do."""
        self.name, self.calls = name, 0
        self._module, self._transport = module, transport
        self.shards, self.shard = (transport.size, transport.rank) if transport else (1, 0)
        self._packed = packed_layer.hand_over(module)
        self.key, self.rows = _keys.issue(self, module.weight.device), len(module.weight)
        setattr(module, _ATTRIBUTE, self)

    def weight(self) -> Tensor | PackedWeight:
        return (self._packed and self._packed.packed()) or self._module.weight

    def run(self, x: Tensor, bias: Tensor | None, fp32: bool) -> Tensor:
        self.calls += 1
        if self._packed:
            self._packed.calls += 1
        weight = self.weight()
        if self._transport is None or x.numel() == 0:
            return product.products(x, [weight], bias, fp32=fp32)[0]
        (partial,) = product.products(x, [weight], shards=self.shards, fp32=True)
        dtype = torch.float32 if fp32 else x.dtype
        return collectives.all_reduce(partial, self._transport, dtype, bias)


def find(module: Any) -> DeterministicLayer | None:
    layer: DeterministicLayer | None = getattr(module, _ATTRIBUTE, None)
    return layer


def _routed(x: Tensor, key: Tensor, bias: Tensor | None, rows: int, fp32: bool) -> Tensor:
    return _keys[key].run(x, bias, fp32)


def _output(x: Tensor, key: Tensor, bias: Tensor | None, rows: int, fp32: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows), dtype=torch.float32 if fp32 else x.dtype)


# Product, sum across ranks, bias and rounding are one op, which no fusion pass can take apart.
_ROUTED_OP = library.register("routed_deterministic_linear", _routed, _output)


def whole_output(module: Any, x: Tensor, bias: Tensor | None, *, fp32: bool = False) -> Tensor:
    """The layer's result, the same on every rank that shares its K. They all pass the bias."""
    layer: DeterministicLayer = getattr(module, _ATTRIBUTE)
    if torch.compiler.is_compiling():
        out: Tensor = _ROUTED_OP(x, layer.key, bias, layer.rows, fp32)
        return out
    return layer.run(x, bias, fp32)


def try_linear(module: Any, x: Tensor, bias: Tensor | None) -> Tensor | None:
    """What a linear method returns, or None if the layer is the engine's.

    The engine will sum a row-parallel layer's result across ranks, wherever the model chooses to.
    Rank 0 has all of it and the others zeros, so that sum is exact in any order.
    """
    layer = find(module)
    if layer is None:
        return None
    if layer.shards == 1:
        return whole_output(module, x, bias)
    has_bias = module.bias is not None  # Only rank 0 is handed it.
    out = whole_output(module, x, None, fp32=has_bias)
    if has_bias:
        out = join_partials(out.unsqueeze(0), x.dtype, bias)
    return out if layer.shard == 0 else out.zero_()
