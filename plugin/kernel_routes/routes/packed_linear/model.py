"""The packed-linear route over a whole model: which layers it takes, and which it frees."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from kernel_routes import envs, text
from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels.gemm import heuristics, runtime
from kernel_routes.layers.linear import self_tests as linear_self_tests
from kernel_routes.layers.linear.finding import LinearLayer
from kernel_routes.layers.linear.layer import RoutedLinear, decline, routed
from kernel_routes.routes.packed_linear import autotune
from kernel_routes.tiles import SEGMENTS
from kernel_routes.weights import freed_tensor, loading
from kernel_routes.weights.entry import UNWATCHABLE, CopiedEntry, Entry, FreedEntry
from kernel_routes.weights.store import HeldEntry

NAME = "packed-linear"
_ALLOCATOR_STEP = 2 << 20


def _unsupported_reason(layer: LinearLayer) -> str | None:
    if layer.is_in_encoder:
        return "an encoder runs no decode batches"
    if layer.gives_fp32:
        return "the engine is asked for FP32 logits"
    if reason := layer.unsupported_reason or heuristics.unsupported_reason(layer.module.weight):
        return reason
    return UNWATCHABLE if layer.module.weight.is_inference() else None


def scratch_bytes(rows: int, columns: int) -> int:
    """What a large batch unpacks a freed weight into."""
    return 2 * min(rows, heuristics.band_rows(rows, columns)) * columns


def _keeps_unpacked() -> bool:
    return bool(envs.KEEP_ORIGINAL.get())


def _why_not_freed(loaded: LoadedModel, layer: LinearLayer) -> str | None:
    if loaded.storage_owner:
        return f"{loaded.storage_owner} holds its weight"
    if loaded.storage_user and envs.KEEP_ORIGINAL.get() is None:
        return f"{loaded.storage_user} needs its weight's storage"
    return layer.other_reader


def _why_decline(loaded: LoadedModel, layer: LinearLayer) -> str | None:
    if reason := _unsupported_reason(layer):
        return reason
    reason = None if _keeps_unpacked() else _why_not_freed(loaded, layer)
    if reason:
        return reason
    verdict = loaded.verdict(NAME, autotune.label(layer.module.weight.shape))
    return verdict.unsupported_reason(is_freed=not _keeps_unpacked()) if verdict else None


def benchmarks(layers: Iterable[LinearLayer]) -> Iterator[Benchmark]:
    return (autotune.of(layer.module) for layer in layers if not _unsupported_reason(layer))


def self_tests(loaded: LoadedModel, layers: Iterable[LinearLayer]) -> Iterator[SelfTest]:
    segments = SEGMENTS if loaded.is_invariant else None
    for layer in layers:
        if _why_decline(loaded, layer):
            continue
        weight = layer.module.weight
        is_kept = _keeps_unpacked()
        arguments = (tuple(weight.shape), weight.dtype, PackedWeight, is_kept, segments, False)
        yield SelfTest(linear_self_tests.gemms, arguments)
        if layer.tables and loaded.ties_embeddings and not is_kept:
            yield SelfTest(linear_self_tests.lookups, (weight.shape[1], weight.dtype))


def create_weights(
    original: Callable[..., Any], method: Any, layer: Any, *args: Any, **kw: Any
) -> Any:
    """The wrapper for both engines' unquantized methods."""
    create = partial(original, method, layer, *args, **kw)
    return loading.create_blank(
        create, layer, lambda weight: not heuristics.unsupported_reason(weight)
    )


def preallocate(loaded: LoadedModel, layers: Iterable[LinearLayer]) -> None:
    """Has the weights that will be freed anyway packed as they are loaded."""
    if loaded.offloads_weights or _keeps_unpacked():
        return
    for layer in layers:
        may_go_to_aux_gemv = layer.name.endswith("indexer.weights_proj")
        if not (_why_decline(loaded, layer) or may_go_to_aux_gemv):
            loading.preallocate(PackedWeight, f"{layer.name}.weight", layer.module.weight)


def _entry_for(layer: LinearLayer) -> HeldEntry:
    if _keeps_unpacked():
        return CopiedEntry(layer.name, layer.module)
    return FreedEntry(layer.name, layer.module, tied=layer.tables)


class PackedLinear:
    def __init__(self, loaded: LoadedModel, layers: Iterable[LinearLayer]) -> None:
        loaded.require_resident_weights()
        self._declined: dict[str, str] = {}
        self.tables: list[Any] = []  # Embeddings whose lookups must reach the hook.
        self._layers: dict[HeldEntry, RoutedLinear] = {}
        segments = SEGMENTS if loaded.is_invariant else None
        owners: dict[object, str] = {}
        # Layers are chosen by configuration alone, since that shapes the graph that engines cache.
        for layer in layers:
            if reason := _why_decline(loaded, layer):
                self._declined[layer.name] = reason
                decline(layer.module)
            elif owner := owners.get(freed_tensor.identity(layer.module.weight)):
                self._declined[layer.name] = f"it shares its weight with {owner}"
            else:
                owners[freed_tensor.identity(layer.module.weight)] = layer.name
                entry = _entry_for(layer)
                served = routed(layer.module)
                self._layers[entry] = served
                served.entry = entry
                served.segments = segments
                timed = loaded.verdict(NAME, autotune.label(entry.weight.shape))
                served.max_tokens = (
                    timed.max_tokens if timed else heuristics.max_tokens(entry.weight)
                )
                for table in layer.tables:
                    if table is not layer.module:
                        routed(table).entry = Entry(layer.name, table)
                    self.tables.append(table)
        self._held = loaded.store.hold(PackedWeight, self._layers)
        kinds = {entry.stored.shape: entry.stored for entry in self._held.made if entry.stored}
        for packed in kinds.values():
            runtime.preload(packed, segments)

    def report(self) -> RouteReport:
        held = self._held
        notes = self._held.notes()
        if held.made and held.made[0].weight.device.type == "cpu":
            notes += ("on the CPU this checks the route; it is slower than the stock path",)
        elif shapes := [entry.weight.shape for entry in held.freed()]:
            scratch = max(scratch_bytes(*shape) for shape in shapes)
            notes += (
                f"the KV cache gains that less up to {text.size(scratch)} of scratch for large "
                f"batches, and up to {text.size(len(shapes) * _ALLOCATOR_STEP)} of rounding",
            )
        calls = {entry.name: self._layers[entry].calls for entry in held.served()}
        declined = self._declined | held.declined()
        return RouteReport(calls, declined, held.nbytes, notes, held.read_unpacked(), held.kept())
