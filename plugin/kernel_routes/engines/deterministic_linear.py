"""The deterministic-linear route over a whole model: what it takes, and what it cannot promise."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from kernel_routes.engines.deterministic_layer import DeterministicLayer, EngineTransport
from kernel_routes.engines.linear_layers import LinearLayer
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import DTYPES
from kernel_routes.ops import product, summation
from kernel_routes.routes import DETERMINISTIC

_EXPERT_CLASSES = frozenset({"FusedMoE", "RoutedExperts"})


def check_settings(tp_size: int, missing_mode: str | None, refused: Mapping[str, object]) -> None:
    """`refused` names each feature that sums in an order of its own, and says whether it is on."""
    if tp_size not in summation.SHARD_COUNTS:
        raise RouteError(f"It supports a TP size of 1, 2, 4 or 8, not {tp_size}.")
    if features := [name for name, is_on in refused.items() if is_on]:
        raise RouteError(f"Its order of summation cannot be kept with {' or '.join(features)}.")
    if missing_mode:
        raise RouteError(
            f"Attention and norms need the engine's invariant mode: add {missing_mode}."
        )


def _obstacle(layer: LinearLayer) -> str | None:
    if layer.obstacle:
        return layer.obstacle
    if "shared_expert" in layer.name:  # It runs on a side stream, where a collective can deadlock.
        return "it belongs to a MoE layer"
    weight = layer.module.weight
    if weight.dtype not in DTYPES:
        return f"its weight is {str(weight.dtype).removeprefix('torch.')}"
    return None if weight.ndim == 2 and weight.numel() else "its weight is not a matrix"


def _unpromised(loaded: LoadedModel, declined: Mapping[str, str]) -> list[str]:
    modules = [module for module in loaded.model.modules() if module not in loaded.owners]
    classes = [{kind.__name__ for kind in type(module).__mro__} for module in modules]
    counts = {
        "quantized or otherwise declined layers": len(declined),
        "MoE layers": sum(bool(names & _EXPERT_CLASSES) for names in classes),
        "layers' LoRA adapters": sum("BaseLayerWithLoRA" in names for names in classes),
        "plain torch.nn.Linear layers": sum(type(module) is nn.Linear for module in modules),
    }
    return [f"{count} {what}" for what, count in counts.items() if count]


class DeterministicLinear:
    copies = None

    def __init__(
        self,
        loaded: LoadedModel,
        layers: Iterable[LinearLayer],
        row_parallel: type[nn.Module],
        tp_coordinator: Any,
    ) -> None:
        self._served: list[DeterministicLayer] = []
        self._declined: dict[str, str] = {}
        transport, loaded_kinds = EngineTransport(tp_coordinator), set()
        for layer in layers:
            if layer.module in loaded.owners:  # Only an invariant route can run beside this one.
                continue
            if reason := _obstacle(layer):
                self._declined[layer.name] = reason
                continue
            weight, is_row = layer.module.weight, isinstance(layer.module, row_parallel)
            shards = layer.module.input_size // weight.shape[1] if is_row else 1
            if shards not in (1, transport.size):
                raise RouteError(f"{layer.name} is sharded over a group other than the TP group.")
            try:
                summation.segments_of_shard(weight.shape[1], shards)
            except ValueError as error:
                cure = "Run the encoder data-parallel." if layer.is_in_encoder else "Use TP 1."
                raise RouteError(f"{layer.name}: {error} {cure}") from None
            group = transport if shards > 1 else None
            self._served.append(served := DeterministicLayer(layer.name, layer.module, group))
            weight = served.weight()
            fp32 = shards > 1 or layer.gives_fp32
            if (
                kind := (type(weight), weight.shape, weight.dtype, shards, fp32)
            ) not in loaded_kinds:
                loaded_kinds.add(kind)
                product.preload(weight, shards, fp32=fp32)

        self._notes: tuple[str, ...] = ()
        if outside := _unpromised(loaded, self._declined):
            note = f"outside its contract, and free to vary with batch or TP: {', '.join(outside)}"
            self._notes = (note,)
            loaded.log.warning("%s: %s.", DETERMINISTIC, note)

    def report(self) -> RouteReport:
        calls = {layer.name: layer.calls for layer in self._served}
        return RouteReport(calls, dict(self._declined), 0, self._notes)
