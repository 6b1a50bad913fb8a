"""The gated-residual route over a whole model, and the ops through which a graph reaches it."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from kernel_routes import tiles
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.formats.stored import DTYPES
from kernel_routes.ops import gated_residual_down, gated_residual_mix, library
from kernel_routes.ops.gated_residual import MOST_STREAMS
from kernel_routes.routes.gated_residual import self_tests as gated_self_tests

_ATTRIBUTE = "_kernel_routes_gated"
# Every large-batch schedule: they differ in splits, and in whether the tiles of tokens pair up.
_PREFILL_BATCHES = range(128, 769, 128)
_BATCHES = (*tiles.TOKEN_COUNTS, *_PREFILL_BATCHES)


class _Calls:
    count = 0


# A graph names a projection only by its weight.
_by_address: "weakref.WeakValueDictionary[int, _Calls]" = weakref.WeakValueDictionary()


def _count(weight: Tensor) -> None:
    if calls := _by_address.get(weight.data_ptr()):
        calls.count += 1


def _down(xn: Tensor, weight: Tensor, streams: int, rank: int, rounds: bool) -> list[Tensor]:
    _count(weight)
    outs = gated_residual_down(xn, weight, streams, rank, round_sums=rounds, constant_weights=True)
    return [out for out in outs if out is not None]


def _fake_down(xn: Tensor, weight: Tensor, streams: int, rank: int, rounds: bool) -> list[Tensor]:
    widths = [rank] if rank == len(weight) else [rank, streams]
    return [xn.new_empty((*xn.shape[:-1], width)) for width in widths]


def _mix(x: Tensor, xn: Tensor, weight: Tensor, streams: int, rounds: bool) -> Tensor:
    _count(weight)
    return gated_residual_mix(x, xn, weight, streams, round_sums=rounds, constant_weights=True)


def _fake_mix(x: Tensor, xn: Tensor, weight: Tensor, streams: int, rounds: bool) -> Tensor:
    return xn.new_empty((*xn.shape[:-1], len(weight) // streams))


_DOWN_OP = library.register("routed_gated_residual_down", _down, _fake_down)
_MIX_OP = library.register("routed_gated_residual_mix", _mix, _fake_mix)


class Site:
    """One of the engine's GatedResidual modules. It holds no copy, so updates need no care."""

    def __init__(self, name: str, module: Any, down: str, *, round_sums: bool) -> None:
        """`down` names the module's down projection."""
        self.module = module
        self._round_sums = round_sums
        self._down = getattr(module, down)
        self._up = module.input_mix_weight_up
        self.linears = {f"{name}.{down}": self._down, f"{name}.input_mix_weight_up": self._up}
        self.calls = {name: _Calls() for name in self.linears}

    def unsupported_reason(self) -> str | None:
        if any(hasattr(linear, "base_layer") for linear in self.linears.values()):
            return "a projection of its module takes LoRA adapters"
        weights = [linear.weight for linear in self.linears.values()]
        if weights[0].dtype != weights[1].dtype or weights[0].dtype not in DTYPES:
            return "its module's weights are not both bfloat16 or both float16"
        if any(weight.ndim != 2 or weight.stride(1) != 1 for weight in weights):
            return "the engine has rearranged its module's weights"
        if self.module.hc_count > MOST_STREAMS:
            return f"it has over {MOST_STREAMS} streams"
        return None

    def self_test(self) -> SelfTest:
        weights = [linear.weight for linear in self.linears.values()]
        sizes = tuple(tuple(weight.shape) for weight in weights), weights[0].dtype
        batches = _BATCHES if weights[0].is_cuda else _BATCHES[:1]
        return SelfTest(
            gated_self_tests.site, (*sizes, self.module.hc_count, self._round_sums, batches)
        )

    def attach(self) -> None:
        for name, linear in self.linears.items():
            _by_address[linear.weight.data_ptr()] = self.calls[name]
        setattr(self.module, _ATTRIBUTE, self)

    def down(self, xn: Tensor) -> tuple[Tensor, Tensor | None]:
        sizes = self.module.hc_count, self._up.weight.shape[1]
        down = _DOWN_OP if library.is_traced() else _down
        lowrank, *inject = down(xn, self._down.weight, *sizes, self._round_sums)
        return lowrank, inject[0] if inject else None

    def mix(self, lowrank: Tensor, xn: Tensor) -> Tensor:
        options = self.module.hc_count, self._round_sums
        mix = _MIX_OP if library.is_traced() else _mix
        out: Tensor = mix(lowrank, xn, self._up.weight, *options)
        return out

    def warm_up(self) -> None:
        """Compiles the kernels of every batch size, ahead of graph capture and of requests."""
        weight = self._down.weight
        if not weight.is_cuda:
            return
        for tokens in _BATCHES:
            xn = weight.new_zeros((tokens, weight.shape[1]))
            self.mix(self.down(xn)[0], xn)
        for calls in self.calls.values():
            calls.count = 0


def find(module: Any) -> Site | None:
    site: Site | None = getattr(module, _ATTRIBUTE, None)
    return site


def self_tests(sites: Iterable[Site]) -> Iterator[SelfTest]:
    return (site.self_test() for site in sites if not site.unsupported_reason())


class GatedResidual:
    def __init__(self, route: str, loaded: LoadedModel, sites: Iterable[Site]) -> None:
        self.served: list[Site] = []
        self._declined: dict[str, str] = {}
        one_of_each_kind = {}
        for site in sites:
            if reason := site.unsupported_reason():
                self._declined |= dict.fromkeys(site.linears, reason)
                continue
            loaded.require_resident_weights()
            site.attach()
            self.served.append(site)
            loaded.owners |= dict.fromkeys(site.linears.values(), route)
            one_of_each_kind[tuple(linear.weight.shape for linear in site.linears.values())] = site
        for site in one_of_each_kind.values():
            site.warm_up()

    def report(self) -> RouteReport:
        calls = {name: found.count for site in self.served for name, found in site.calls.items()}
        return RouteReport(calls, dict(self._declined), 0)
