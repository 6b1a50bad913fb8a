"""The shard-projections route: a rank holds its rows of a replicated weight, and gathers results.

A layer is sharded as soon as the engine has built it, before any weight is loaded. The GEMM stays
the layer's own, so the linear routes see an ordinary, smaller weight.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.ops import all_gather, all_gather_pair

_SHARD = "_kernel_routes_shard"
_DECLINED = "_kernel_routes_not_sharded"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _first(result: Any) -> Tensor:
    """A linear layer returns its bias too, and a router may not."""
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out


def _like(result: Any, out: Tensor) -> Any:
    return (out, *result[1:]) if isinstance(result, tuple) else out


class Shard:
    """Replaces the module's weight, its loader and its `forward`."""

    def __init__(self, module: Any, tp: Any, parts: Sequence[int]) -> None:
        """`parts` counts the rows of each checkpoint tensor that the weight starts with.

        Any rows after those belong to a tensor that the engine shards itself.
        """
        weight = module.weight
        self._tp = tp
        self._parts = parts
        self.rows = sum(parts) // tp.world_size
        saved_rows = sum(parts) - self.rows
        self.saved_bytes = saved_rows * weight.shape[1] * weight.itemsize
        self.calls = 0
        self._gemm: Callable[..., Any] = module.forward
        self._partner: Shard | None = None
        self._ahead: tuple[Tensor, Any] | None = None  # An input, and its result gathered early.
        weight.data = weight.data.new_empty((len(weight) - saved_rows, weight.shape[1]))
        weight.weight_loader = self.load
        module.forward = self.forward
        setattr(module, _SHARD, self)

    def load(self, param: Tensor, loaded_weight: Tensor, part: int | None = None) -> None:
        """`loaded_weight` is that part, or with None all of the replicated rows.

        vLLM's reload replays this call with another tensor under the name `param`.
        """
        ranks = self._tp.world_size
        rank = self._tp.rank_in_group
        sizes = [*self._parts, (len(param) - self.rows) * ranks]
        expected = [sum(self._parts) if part is None else sizes[part], param.shape[1]]
        if list(loaded_weight.shape) != expected:
            raise ValueError(
                f"shard-projections expected a weight of shape {expected}, "
                f"not {list(loaded_weight.shape)}. It loads whole tensors only."
            )
        if part == len(self._parts):
            param.data[self.rows :].copy_(loaded_weight.chunk(ranks)[rank])
            return
        offset = sum(sizes[: part or 0]) - rank * self.rows
        begin = max(offset, 0)
        end = min(offset + len(loaded_weight), self.rows)
        if begin < end:
            param.data[begin:end].copy_(loaded_weight[begin - offset : end - offset])

    def precede(self, partner: "Shard") -> None:
        """The engine calls `partner` next, on the same input and stream: one gather serves both."""
        self._partner = partner

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        group = self._tp.device_group
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            self.calls += 1
            ahead = self._ahead
            self._ahead = None
            if ahead is not None and ahead[0] is x:
                return ahead[1]
        result = self._gemm(x, *args, **kwargs)
        out = _first(result)
        partner = self._partner
        if is_eager and partner:
            other = partner._gemm(x)
            out, others = all_gather_pair(out, _first(other), group)
            partner._ahead = x, _like(other, others)
            return _like(result, out)
        whole = all_gather(out[..., : self.rows], group)
        rest = out[..., self.rows :]
        return _like(result, torch.cat((whole, rest), -1) if rest.shape[-1] else whole)


def find(module: Any) -> Shard | None:
    shard: Shard | None = getattr(module, _SHARD, None)
    return shard


def _unsupported_reason(module: Any, rows: int, ranks: int, plain_method: type) -> str | None:
    method = getattr(module, "quant_method", None)
    weight = getattr(module, "weight", None)
    if not isinstance(method, plain_method | None) or getattr(weight, "dtype", 0) not in _DTYPES:
        return f"it is quantized or repacked, by {type(method).__name__}"
    if getattr(module, "bias", None) is not None:
        return "it has a bias"
    if ranks == 1:
        return "the TP size is 1"
    return f"{ranks} ranks cannot share its {rows} rows equally" if rows % ranks else None


class Sharder:
    def __init__(self, tp: Any, plain_method: type, unsupported_reason: str | None) -> None:
        """`unsupported_reason` says why the engine's settings allow no layer to be sharded."""
        self._tp = tp
        self._plain_method = plain_method
        self._unsupported_reason = unsupported_reason

    def shard(
        self, module: Any, parts: Sequence[int], unsupported_reason: str | None = None
    ) -> Shard | None:
        if module is None:
            return None
        ranks = self._tp.world_size
        reason = self._unsupported_reason or unsupported_reason
        reason = reason or _unsupported_reason(module, sum(parts), ranks, self._plain_method)
        if reason:
            setattr(module, _DECLINED, reason)
            return None
        return Shard(module, self._tp, parts)

    def shard_moe(self, moe: Any, unsupported_reason: str | None) -> bool:
        """The router and the routed down projection. Says whether either was sharded."""
        router = self.shard(moe.gate, [len(moe.gate.weight)], unsupported_reason)
        down = self.shard(moe.routed_expert_down_proj, [moe.moe_hidden_size], unsupported_reason)
        if router and down:
            router.precede(down)
        return bool(router or down)


class ShardProjections:
    def __init__(self, loaded: LoadedModel) -> None:
        self._shards: dict[str, Shard] = {}
        self._declined: dict[str, str] = {}
        for name, module in loaded.model.named_modules():
            if shard := find(module):
                self._shards[name] = shard
            if _DECLINED in vars(module):
                self._declined[name] = vars(module)[_DECLINED]

    def report(self) -> RouteReport:
        calls = {name: shard.calls for name, shard in self._shards.items()}
        saved = sum(shard.saved_bytes for shard in self._shards.values())
        return RouteReport(calls, dict(self._declined), -saved, only_shards=True)
