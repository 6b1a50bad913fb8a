"""A routed linear layer, and the op through which an engine's graph reaches it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.kernels.operands import Weight
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.layers.linear.ranks import EngineTransport
from kernel_routes.ops import activated_linear, collectives, join_partials, library, unpack
from kernel_routes.ops.embedding import packed_embedding
from kernel_routes.ops.linear import gemm_plan_key, layer_gemm, layer_plan
from kernel_routes.tiles import MAX_DECODE_TOKENS
from kernel_routes.weights.entry import Entry

_ATTRIBUTE = "_kernel_routes_linear"


def _by_method(module: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = module.quant_method.apply(module, x, bias)
    return out


class RoutedLinear:
    """Storage and order of summation are fields, so any of the linear routes can share a layer."""

    def __init__(self, module: Any, stock: Callable[..., Tensor] = _by_method) -> None:
        """`stock` takes the module, x and the bias."""
        self.module, self.stock, self.calls = module, stock, 0
        (self.rows, self.columns), self.dtype = module.weight.shape, module.weight.dtype
        self.entry: Entry | None = None  # Without one, the weight is plain.
        self.max_tokens = 0  # Past this, the engine's kernel is faster on an original that is kept.
        self.segments: int | None = None  # The order, as in kernels/gemm/heuristics.py.
        self.takes_every_call = False  # Otherwise the engine takes what the stored form cannot.
        self.transport: EngineTransport | None = None  # Joins the ranks that share K.
        # While set, this is asked first for the result, with the next layer's work done too.
        self.with_next: Callable[[Tensor, Tensor | None], Tensor | None] | None = None
        self.key = new_key(self, module.weight.device)
        setattr(module, _ATTRIBUTE, self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the module is not served, since its key and its entry name this one."""
        return type(None), ()

    def weight(self) -> Weight:
        return (self.entry and self.entry.current()) or self.module.weight

    def _is_the_engines(self, x: Tensor, bias: Tensor | None, weight: Weight) -> bool:
        held = self.entry and self.entry.stored
        if not held or x.dtype != held.dtype or (bias is not None and bias.dtype != held.dtype):
            return True
        is_large = held.original is not None and x.numel() > self.max_tokens * held.shape[1]
        return self.segments is None and (is_large or weight is not held)

    def _is_for_unpacking(self, x: Tensor) -> bool:
        """The CPU's ordered GEMM is slow."""
        return self.segments is None and x.is_cpu and x.numel() > MAX_DECODE_TOKENS * x.shape[-1]

    def run(self, x: Tensor, bias: Tensor | None, fp32: bool) -> Tensor | None:
        if self.with_next and (out := self.with_next(x, bias)) is not None:
            return out
        if not fp32 and (run := self.bare_plan(x, bias)):
            self.calls += 1
            gemm: Tensor = run(x, (self.entry and self.entry.stored,), bias)[0]
            return gemm
        weight = self.weight()
        if not self.takes_every_call and self._is_the_engines(x, bias, weight):
            return None
        self.calls += 1
        if self.transport is not None and x.numel():
            partial = layer_gemm(x, weight, None, True, self.segments)
            dtype = torch.float32 if fp32 else x.dtype
            return collectives.all_reduce(partial, self.transport, dtype, bias)
        if self._is_for_unpacking(x):
            assert not isinstance(weight, Tensor)
            return torch.nn.functional.linear(x, unpack(weight), bias)
        return layer_gemm(x, weight, bias, fp32, self.segments)

    def output(self, x: Tensor, bias: Tensor | None, fp32: bool = False) -> Tensor:
        """By the route, or else by the engine."""
        out = self.run(x, bias, fp32)
        return self.stock(self.module, x, bias) if out is None else out

    def form(self) -> object:
        """With the layouts of x and the bias, this decides the output's and `bare_plan`."""
        return self.rows, not self.transport and gemm_plan_key(self.weight(), False, self.segments)

    def bare_plan(
        self, x: Tensor, bias: Tensor | None, activation: Activation | None = None
    ) -> library.Run | None:
        """What `run` comes to, if that is only a GEMM on the stored weight."""
        weight = self.weight()
        if self.transport or (form := gemm_plan_key(weight, False, self.segments)) is None:
            return None
        kept: list[library.Run | None] = library.kept_list((form, activation), (x, bias))
        if not kept:
            if self._is_the_engines(x, bias, weight) or self._is_for_unpacking(x):
                kept.append(None)
            elif activation:
                kept.append(activated_linear.layer_plan(x, weight, bias, self.segments, activation))
            else:
                kept.append(layer_plan(x, weight, bias, False, self.segments))
        return kept[0]

    def whole_output(self, x: Tensor, bias: Tensor | None, *, fp32: bool = False) -> Tensor | None:
        """The same on all ranks that share K, which all pass the bias; or None, as below."""
        if torch.compiler.is_compiling():
            out: Tensor = LINEAR_OP(x, self.key, bias, self.rows, fp32)
            return out
        return self.run(x, bias, fp32)

    def look_up(self, ids: Tensor) -> Tensor:
        """For an embedding that shares the weight."""
        out: Tensor
        if torch.compiler.is_compiling():
            out = _LOOKUP_OP(ids, self.key, self.columns, self.dtype)
        elif isinstance(weight := self.weight(), Tensor) or weight.original is not None:
            out = torch.nn.functional.embedding(ids, self.module.weight)
        else:
            out = packed_embedding(ids, weight)
        return out


def find(module: Any) -> RoutedLinear | None:
    layer: RoutedLinear | None = getattr(module, _ATTRIBUTE, None)
    return layer


def decline(module: Any) -> None:
    """Spares each of its calls a failed look-up, which takes a module two microseconds."""
    vars(module).setdefault(_ATTRIBUTE, None)


def routed(module: Any) -> RoutedLinear:
    """The caller must keep it."""
    return find(module) or RoutedLinear(module)


def _output(x: Tensor, key: Tensor, bias: Tensor | None, rows: int, fp32: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows), dtype=torch.float32 if fp32 else x.dtype)


# Inside it, torch.compile can neither freeze the choice by batch size nor take the GEMM, the sum
# across ranks, the bias and the rounding apart.
LINEAR_OP = library.register(
    "routed_linear", lambda x, key, bias, _, fp32: layer_of(key).output(x, bias, fp32), _output
)


def _looked_up(ids: Tensor, key: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, columns), dtype=dtype)


_LOOKUP_OP = library.register(
    "routed_embedding", lambda ids, key, *_: layer_of(key).look_up(ids), _looked_up
)


def embedding(original: Any, method: Any, layer: Any, input_: Tensor) -> Tensor:
    """The wrapper for both engines' unquantized lookup."""
    found = find(layer)
    return (
        original(method, layer, input_)
        if found is None or not found.entry
        else found.look_up(input_)
    )


def try_linear(module: Any, x: Tensor, bias: Tensor | None) -> Tensor | None:
    """What a linear method returns, or None if this call is the engine's."""
    layer = find(module)
    if layer is None or layer.transport is None:
        return None if layer is None else layer.whole_output(x, bias)
    has_bias = module.bias is not None  # Only rank 0 is handed it.
    out = layer.whole_output(x, None, fp32=has_bias)
    assert out is not None
    if has_bias:
        out = join_partials(out.unsqueeze(0), x.dtype, bias)
    return layer.transport.share_of(out, is_on_every_rank=not has_bias)


def apply(original: Any, method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """The wrapper for the `apply` of both engines' unquantized methods."""
    out = try_linear(layer, x, bias)
    return original(method, layer, x, bias) if out is None else out
