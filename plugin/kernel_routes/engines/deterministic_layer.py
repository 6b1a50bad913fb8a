"""One layer under deterministic-linear, and the op through which an engine's graph reaches it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from kernel_routes.comm.transport import Transport
from kernel_routes.ops import collectives, join_partials, library, product

_ATTRIBUTE = "_kernel_routes_deterministic"
# For counting calls: a graph names a layer only by its weight.
_by_address: "weakref.WeakValueDictionary[int, DeterministicLayer]" = weakref.WeakValueDictionary()
_tp_transport: Transport | None = None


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
        global _tp_transport
        self.name, self.calls = name, 0
        self.shards, self.shard = (transport.size, transport.rank) if transport else (1, 0)
        _tp_transport = transport or _tp_transport
        _by_address[module.weight.data_ptr()] = self
        setattr(module, _ATTRIBUTE, self)


def find(module: Any) -> DeterministicLayer | None:
    layer: DeterministicLayer | None = getattr(module, _ATTRIBUTE, None)
    return layer


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, shards: int, fp32: bool) -> Tensor:
    if shards == 1 or x.numel() == 0:
        return product.products(x, [weight], bias, fp32=fp32)[0]
    assert _tp_transport is not None
    (partial,) = product.products(x, [weight], shards=shards, fp32=True)
    return collectives.all_reduce(partial, _tp_transport, torch.float32 if fp32 else x.dtype, bias)


def _routed(x: Tensor, weight: Tensor, bias: Tensor | None, shards: int, fp32: bool) -> Tensor:
    if layer := _by_address.get(weight.data_ptr()):
        layer.calls += 1
    return _linear(x, weight, bias, shards, fp32)


def _output(x: Tensor, weight: Tensor, bias: Tensor | None, shards: int, fp32: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)), dtype=torch.float32 if fp32 else x.dtype)


# Product, sum across ranks, bias and rounding are one op, which no fusion pass can take apart.
_ROUTED_OP = library.register("routed_deterministic_linear", _routed, _output)


def whole_output(module: Any, x: Tensor, bias: Tensor | None, *, fp32: bool = False) -> Tensor:
    """The layer's result, the same on every rank that shares its K. They all pass the bias."""
    layer: DeterministicLayer = getattr(module, _ATTRIBUTE)
    if torch.compiler.is_compiling():
        out: Tensor = _ROUTED_OP(x, module.weight, bias, layer.shards, fp32)
        return out
    layer.calls += 1
    return _linear(x, module.weight, bias, layer.shards, fp32)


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
