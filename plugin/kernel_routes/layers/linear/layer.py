"""A routed linear layer, and the op through which an engine's graph reaches it."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.kernels.operands import Weight
from kernel_routes.layers.keys import layer_of, new_key
from kernel_routes.layers.linear.ranks import EngineTransport
from kernel_routes.ops import activated_linear, collectives, join_partials, library, linear, unpack
from kernel_routes.ops.embedding import packed_embedding
from kernel_routes.ops.linear import gemm_plan_key, layer_gemm
from kernel_routes.tiles import MAX_DECODE_TOKENS
from kernel_routes.weights.entry import Entry

if TYPE_CHECKING:
    from kernel_routes.layers.fusion.activated_gemm import ActivatedGemm

_ATTRIBUTE = "_kernel_routes_linear"


def _apply_quant_method(module: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = module.quant_method.apply(module, x, bias)
    return out


class RoutedLinear:
    """Storage and order of summation are fields, so any of the linear routes can share a layer."""

    def __init__(self, module: Any, stock: Callable[..., Tensor] = _apply_quant_method) -> None:
        """`stock` is the engine's own GEMM. It takes the module, x and the bias."""
        self.module = module
        self.stock = stock
        self.calls = 0
        self.rows, self.columns = module.weight.shape
        self.dtype = module.weight.dtype
        self.entry: Entry | None = None  # Without one, the weight is plain.
        self.max_tokens = 0  # Past this, the engine's kernel is faster on a kept unpacked weight.
        self.segments: int | None = None  # The order, as in kernels/gemm/heuristics.py.
        self.takes_every_call = False  # Otherwise the engine takes what the stored weight cannot.
        self.transport: EngineTransport | None = None  # Sums over the ranks that share K.
        self.fusion: ActivatedGemm | None = None  # With the activation that follows.
        self.key = new_key(self, module.weight.device)
        setattr(module, _ATTRIBUTE, self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the module is not served, since its key and its entry name this one."""
        return type(None), ()

    def weight(self) -> Weight:
        """The stored weight if it is up to date, and otherwise the module's."""
        stored = None if self.entry is None else self.entry.current()
        return self.module.weight if stored is None else stored

    def _is_for_the_engine(self, x: Tensor, bias: Tensor | None, weight: Weight) -> bool:
        stored = None if self.entry is None else self.entry.stored
        if stored is None or x.dtype != stored.dtype:
            return True
        if bias is not None and bias.dtype != stored.dtype:
            return True
        is_large = stored.original is not None and x.numel() > self.max_tokens * stored.shape[1]
        return self.segments is None and (is_large or weight is not stored)

    def _is_for_unpacking(self, x: Tensor) -> bool:
        """The CPU's ordered GEMM is slow."""
        return self.segments is None and x.is_cpu and x.numel() > MAX_DECODE_TOKENS * x.shape[-1]

    def run(self, x: Tensor, bias: Tensor | None, fp32: bool) -> Tensor | None:
        """The result, or None if this call is the engine's."""
        if self.fusion is not None:
            activated = self.fusion.try_run(x, bias)
            if activated is not None:
                return activated
        plan = None if fp32 else self.find_plan(x, bias)
        if plan is not None:
            return self.run_plan(plan, x, bias)
        weight = self.weight()
        if not self.takes_every_call and self._is_for_the_engine(x, bias, weight):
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
        """The result, from the route or else from the engine."""
        out = self.run(x, bias, fp32)
        return self.stock(self.module, x, bias) if out is None else out

    def plan_key(self) -> Hashable:
        """With the layouts of x and the bias, this decides the output's layout and the plan."""
        key = None
        if self.transport is None:
            key = gemm_plan_key(self.weight(), False, self.segments)
        return RoutedLinear, self.rows, key, self.fusion is None

    def find_plan(
        self, x: Tensor, bias: Tensor | None, activation: Activation | None = None
    ) -> library.Run | None:
        """A plan for `run_plan`, or None if this call is more than a GEMM on the stored weight."""
        weight = self.weight()
        if self.transport is not None:
            return None
        key = gemm_plan_key(weight, False, self.segments)
        if key is None:
            return None
        owner = RoutedLinear, key, activation
        return library.find_plan(owner, (x, bias), self._make_plan, (x, weight, bias, activation))

    def _make_plan(
        self, x: Tensor, weight: StoredWeight, bias: Tensor | None, activation: Activation | None
    ) -> library.Run | None:
        if self._is_for_the_engine(x, bias, weight) or self._is_for_unpacking(x):
            return None
        if activation is None:
            return linear.plan(x, (weight,), bias, (False,), self.segments, False)
        return activated_linear.plan(x, (weight,), bias, self.segments, activation)

    def run_plan(self, plan: library.Run, x: Tensor, bias: Tensor | None) -> Tensor:
        """It follows `find_plan` or `plan_key`, which bring the stored weight up to date."""
        assert self.entry is not None
        self.calls += 1
        out: Tensor = plan(x, (self.entry.stored,), bias)[0]
        return out

    def whole_output(self, x: Tensor, bias: Tensor | None, *, fp32: bool = False) -> Tensor | None:
        """As `run`, and traceable. Ranks that share K all pass the bias, and all get the sum."""
        if torch.compiler.is_compiling():
            out: Tensor = LINEAR_OP(x, self.key, bias, self.rows, fp32)
            return out
        return self.run(x, bias, fp32)

    def look_up(self, ids: Tensor) -> Tensor:
        """For an embedding that shares the weight."""
        if torch.compiler.is_compiling():
            traced: Tensor = _LOOKUP_OP(ids, self.key, self.columns, self.dtype)
            return traced
        weight = self.weight()
        if isinstance(weight, Tensor) or weight.original is not None:
            return torch.nn.functional.embedding(ids, self.module.weight)
        out: Tensor = packed_embedding(ids, weight)
        return out


def find(module: Any) -> RoutedLinear | None:
    layer: RoutedLinear | None = getattr(module, _ATTRIBUTE, None)
    return layer


def decline(module: Any) -> None:
    """Spares each of its calls a failed look-up, which takes a module two microseconds."""
    vars(module).setdefault(_ATTRIBUTE, None)


def routed(module: Any) -> RoutedLinear:
    """The module's routed layer, which is made if it has none. The caller must keep it."""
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
    if found is None or found.entry is None:
        out: Tensor = original(method, layer, input_)
        return out
    return found.look_up(input_)


def try_linear(module: Any, x: Tensor, bias: Tensor | None) -> Tensor | None:
    """What a linear method returns, or None if this call is the engine's."""
    layer = find(module)
    if layer is None:
        return None
    if layer.transport is None:
        return layer.whole_output(x, bias)
    has_bias = module.bias is not None  # Only rank 0 is handed the bias.
    out = layer.whole_output(x, None, fp32=has_bias)
    assert out is not None
    if has_bias:
        out = join_partials(out.unsqueeze(0), x.dtype, bias)
    return layer.transport.share_of(out, is_on_every_rank=not has_bias)


def apply(original: Any, method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """The wrapper for the `apply` of both engines' unquantized methods."""
    out = try_linear(layer, x, bias)
    return original(method, layer, x, bias) if out is None else out
