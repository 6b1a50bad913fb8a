"""The four aux-gemv routes over a whole model, the same way in both engines."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import RouteReport
from kernel_routes.formats.stored import DTYPES, StoredWeight
from kernel_routes.ops import Fp13Weight, PackedWeight
from kernel_routes.ops.linear import gemms
from kernel_routes.routes.aux_gemv import self_tests as aux_self_tests
from kernel_routes.weights.entry import UNWATCHABLE, CopiedEntry

MAX_TOKENS = 16  # The routes' limit. The op takes any batch.
_BATCHES = (8, MAX_TOKENS)  # One for each tile.
_FORMATS: dict[str, type[StoredWeight]] = {
    "aux-gemv-packed": PackedWeight,
    "aux-gemv-fp13": Fp13Weight,
}
_ATTRIBUTE = "_kernel_routes_projection"


@dataclass(frozen=True)
class Site:
    """An attention layer's projections by name, largest first."""

    modules: dict[str, Any]
    unsupported_reason: str | None = None


class AuxProjection:
    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.module = module
        self.fp32 = not name.endswith("weights_proj")  # The compressors accumulate in FP32.
        self.entry: CopiedEntry | None = None
        self.launched_with: Sequence[AuxProjection] = (self,)
        self.calls = 0

    def weight(self) -> Tensor | StoredWeight:
        stored = self.entry.current() if self.entry else None
        return stored or self.module.weight


def find(module: Any, x: Any) -> AuxProjection | None:
    """The module's projection, or None if this call is the engine's."""
    projection: AuxProjection | None = vars(module).get(_ATTRIBUTE)
    if (
        projection is None
        or torch.compiler.is_compiling()  # Tracing would freeze the choice below.
        or not isinstance(x, Tensor)
        or x.dtype != module.weight.dtype
        or not 0 < x.numel() <= MAX_TOKENS * x.shape[-1]
    ):
        return None
    return projection


def _multiply(group: Sequence[AuxProjection], x: Tensor) -> list[Tensor]:
    weights = [each.weight() for each in group]
    fp32 = [each.fp32 for each in group]
    return gemms(x, weights, None, fp32, constant=True)  # Updates come between steps.


def launch(projections: Sequence[AuxProjection], x: Tensor) -> dict[AuxProjection, Tensor]:
    for projection in projections:
        projection.calls += 1
    return dict(zip(projections, _multiply(projections, x), strict=True))


def _unsupported_reason(site: Site) -> str | None:
    if any(hasattr(module, "base_layer") for module in site.modules.values()):
        return "a projection of its layer takes LoRA adapters"
    weights = [module._parameters.get("weight") for module in site.modules.values()]
    dtypes = {getattr(weight, "dtype", None) for weight in weights}
    if len(dtypes) > 1 or not dtypes <= set(DTYPES):
        return "its layer's projections are not all bfloat16 or all float16"
    if any(weight.ndim != 2 or not weight.is_contiguous() for weight in weights):
        return "the engine has rearranged its layer's weights"
    if any(weight.is_inference() for weight in weights):
        return UNWATCHABLE
    return site.unsupported_reason


def sites_of(
    model: nn.Module, attention: type[nn.Module], compressor: type[nn.Module], linear_name: str
) -> Iterable[tuple[Any, dict[str, Any]]]:
    """Each C4 and C128 layer with its projections. The engines differ in one name."""
    for name, layer in model.named_modules():
        if isinstance(layer, attention) and isinstance(layer.compressor, compressor):
            paths = [f"compressor.{linear_name}"]
            if getattr(layer, "indexer", None) is not None:
                paths += [f"indexer.compressor.{linear_name}", "indexer.weights_proj"]
            yield layer, {f"{name}.{path}": layer.get_submodule(path) for path in paths}


def _projections(route: str, site: Site) -> list[AuxProjection]:
    projections = [AuxProjection(*item) for item in site.modules.items()]
    if route != "aux-gemv-split":
        for projection in projections:
            projection.launched_with = projections
    return projections


def self_tests(route: str, sites: Iterable[Site]) -> Iterator[SelfTest]:
    served = []
    for site in sites:
        if not _unsupported_reason(site):
            served += _projections(route, site)
    for projection in served:
        for group in ([projection], projection.launched_with):
            shapes = tuple(tuple(each.module.weight.shape) for each in group)
            fp32 = tuple(each.fp32 for each in group)
            dtype = projection.module.weight.dtype
            for tokens in _BATCHES:
                arguments = (shapes, fp32, dtype, _FORMATS.get(route), tokens)
                yield SelfTest(aux_self_tests.launch, arguments)


def _compile_kernels(projection: AuxProjection) -> None:
    """Runs each launch once, since nothing can be compiled during graph capture."""
    weight = projection.module.weight
    for tokens in _BATCHES:
        for group in ([projection], projection.launched_with):
            _multiply(group, weight.new_zeros((tokens, weight.shape[1])))


class AuxGemv:
    def __init__(self, route: str, loaded: LoadedModel, sites: Iterable[Site]) -> None:
        self._declined: dict[str, str] = {}
        self._served: list[AuxProjection] = []
        for site in sites:
            if reason := _unsupported_reason(site):
                self._declined |= dict.fromkeys(site.modules, reason)
                continue
            self._served += _projections(route, site)
        if self._served:
            loaded.require_resident_weights()
        if route in _FORMATS:
            for projection in self._served:
                projection.entry = CopiedEntry(projection.name, projection.module)
        wanted = [projection.entry for projection in self._served if projection.entry]
        self._held = loaded.store.hold(_FORMATS.get(route) or PackedWeight, wanted)
        for projection in self._served:
            if projection.module.weight.is_cuda:
                _compile_kernels(projection)
            setattr(projection.module, _ATTRIBUTE, projection)
            loaded.owners[projection.module] = route

    def report(self) -> RouteReport:
        calls = {projection.name: projection.calls for projection in self._served}
        unpacked = self._held.not_made | self._held.read_unpacked()
        return RouteReport(
            calls, dict(self._declined), self._held.nbytes, self._held.notes(), unpacked
        )
