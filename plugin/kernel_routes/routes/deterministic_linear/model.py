"""The deterministic-linear route over a whole model: what it takes, and what it cannot promise."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import DTYPES, StoredWeight
from kernel_routes.kernels.gemm import runtime, summation
from kernel_routes.layers.attention import self_tests as attention_tests
from kernel_routes.layers.attention.paged import PagedAttention
from kernel_routes.layers.gdn import self_tests as gdn_self_tests
from kernel_routes.layers.gdn.layer import ServedDeltaNet
from kernel_routes.layers.linear import self_tests
from kernel_routes.layers.linear.finding import LinearLayer
from kernel_routes.layers.linear.layer import RoutedLinear, routed
from kernel_routes.layers.linear.ranks import EngineTransport
from kernel_routes.ops import join_partials
from kernel_routes.selection import DETERMINISTIC

ENGINES_ATTENTION = "attention stays the engine's, and free to vary with TP"
_EXPERT_CLASSES = frozenset({"FusedMoE", "RoutedExperts"})


def check_settings(tp_size: int, missing_mode: str | None, refused: Mapping[str, object]) -> None:
    """`refused` names each feature that sums in an order of its own, and says whether it is on."""
    if tp_size not in summation.SHARD_COUNTS:
        raise RouteError(f"It supports a TP size of 1, 2, 4 or 8, not {tp_size}.")
    if features := [name for name, is_on in refused.items() if is_on]:
        raise RouteError(f"Its order of summation cannot be kept with {' or '.join(features)}.")
    if missing_mode:
        raise RouteError(
            f"Norms and other kernels need the engine's invariant mode: add {missing_mode}."
        )


def moe_unsupported_reason(name: str) -> str | None:
    """A shared expert runs on a side stream, where a collective can deadlock."""
    return "it belongs to a MoE layer" if "shared_expert" in name else None


def _unsupported_reason(layer: LinearLayer, loaded: LoadedModel) -> str | None:
    if layer.unsupported_reason:
        return layer.unsupported_reason
    if layer.module not in loaded.on_main_stream and (reason := moe_unsupported_reason(layer.name)):
        return reason
    weight = layer.module.weight
    if weight.dtype not in DTYPES:
        return f"its weight is {str(weight.dtype).removeprefix('torch.')}"
    return None if weight.ndim == 2 and weight.numel() else "its weight is not a matrix"


def _outside_contract(loaded: LoadedModel, declined: Mapping[str, str]) -> list[str]:
    """Counts the layers whose bits may still depend on the batch or the TP size."""
    modules = [module for module in loaded.model.modules() if module not in loaded.owners]
    classes = [{kind.__name__ for kind in type(module).__mro__} for module in modules]
    counts = {
        "quantized or otherwise declined layers": len(declined),
        "MoE layers": sum(bool(names & _EXPERT_CLASSES) for names in classes),
        "layers' LoRA adapters": sum("BaseLayerWithLoRA" in names for names in classes),
        "plain torch.nn.Linear layers": sum(type(module) is nn.Linear for module in modules),
    }
    return [f"{count} {what}" for what, count in counts.items() if count]


def _preload(layer: RoutedLinear, shards: int, *, fp32: bool) -> None:
    weight = layer.weight()
    runtime.preload(weight, layer.segments, fp32=fp32)
    for parts, dtype in itertools.product({1, shards}, (weight.dtype, torch.float32)):
        join_partials(torch.zeros((parts, 1), dtype=torch.float32, device=weight.device), dtype)


def _self_tests(layer: RoutedLinear, shards: int, *, fp32: bool) -> Iterator[SelfTest]:
    weight = layer.weight()
    kind = type(weight) if isinstance(weight, StoredWeight) else None
    keeps_unpacked = isinstance(weight, StoredWeight) and weight.original is not None
    arguments = (tuple(weight.shape), weight.dtype, kind, keeps_unpacked, layer.segments, fp32)
    yield SelfTest(self_tests.gemms, arguments)
    yield SelfTest(self_tests.reductions, (shards, weight.dtype))


class DeterministicLinear:
    def __init__(
        self,
        loaded: LoadedModel,
        layers: Iterable[LinearLayer],
        row_parallel: type[nn.Module],
        transport: EngineTransport,
        delta_nets: Mapping[str, ServedDeltaNet | str] | None = None,
        attention_declined: str | None = None,
    ) -> None:
        """Of a gated delta net that is not served, `delta_nets` has the reason.

        `attention_declined` is why attention stays the engine's, if it does.
        """
        self._served: dict[str, RoutedLinear | ServedDeltaNet] = {}
        self._declined: dict[str, str] = {}
        one_of_each_kind = {}
        for layer in layers:
            if layer.module in loaded.owners:  # Only an invariant route can run beside this one.
                continue
            if reason := _unsupported_reason(layer, loaded):
                self._declined[layer.name] = reason
                continue
            weight = layer.module.weight
            is_row = isinstance(layer.module, row_parallel)
            shards = layer.module.input_size // weight.shape[1] if is_row else 1
            if shards not in (1, transport.size):
                raise RouteError(f"{layer.name} is sharded over a group other than the TP group.")
            try:
                segments = summation.segments_of_shard(weight.shape[1], shards)
            except ValueError as error:
                cure = "Run the encoder data-parallel." if layer.is_in_encoder else "Use TP 1."
                raise RouteError(f"{layer.name}: {error} {cure}") from None
            served = routed(layer.module)
            served.segments = segments
            served.takes_every_call = True
            served.transport = transport if shards > 1 else None
            self._served[layer.name] = served
            kind = (type(served.weight()), weight.shape, weight.dtype, shards, layer.gives_fp32)
            one_of_each_kind[kind] = served
        self._self_tests: list[SelfTest] = []
        for (*_, shards, gives_fp32), served in one_of_each_kind.items():
            fp32 = gives_fp32 or shards > 1  # The ranks' partial sums are in FP32.
            _preload(served, shards, fp32=fp32)
            self._self_tests += _self_tests(served, shards, fp32=fp32)
        for name, delta_net in (delta_nets or {}).items():
            self._add_delta_net(loaded, name, delta_net)

        self._attention: PagedAttention | None = loaded.attention
        if self._attention:
            self._self_tests += attention_tests.of(self._attention)

        self._notes: list[str] = []
        if attention_declined:
            self._notes.append(f"{ENGINES_ATTENTION}: {attention_declined}")
        if outside := _outside_contract(loaded, self._declined):
            note = f"outside its contract, and free to vary with batch or TP: {', '.join(outside)}"
            self._notes.append(note)
        for note in self._notes:
            loaded.log.warning("%s: %s.", DETERMINISTIC, note)

    def _add_delta_net(self, loaded: LoadedModel, name: str, layer: ServedDeltaNet | str) -> None:
        if isinstance(layer, str):
            self._declined[name] = layer
            return
        self._served[name] = layer
        loaded.owners[layer.module.norm] = DETERMINISTIC
        self._self_tests.append(SelfTest(gdn_self_tests.kernels, (layer.dtype, layer.head_size)))

    def self_tests(self) -> list[SelfTest]:
        return self._self_tests

    def report(self) -> RouteReport:
        calls = {name: layer.calls for name, layer in self._served.items()}
        if self._attention and not self._attention.is_packed:  # Or else packed-kv reports it.
            calls |= {name: layer.calls for name, layer in self._attention.layers.items()}
        return RouteReport(calls, dict(self._declined), 0, tuple(self._notes))
