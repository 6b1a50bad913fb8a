"""packed-experts in vLLM."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines import session
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.moe import vllm as experts
from kernel_routes.layers.moe import vllm_backend
from kernel_routes.layers.moe.layer import ExpertLayer, find
from kernel_routes.routes.packed_experts import model
from kernel_routes.weights import freed_tensor, loading


def _replace_parameter(
    original: Callable[..., None], layer: Any, param_name: str, new_tensor: Any, **kwargs: Any
) -> None:
    """Triton's backend hands back the weight that it got. A new parameter would be an alias."""
    is_same_weight = new_tensor is getattr(layer, param_name, None)
    if is_same_weight and freed_tensor.values_of(new_tensor):
        return
    original(layer, param_name, new_tensor, **kwargs)


HOOKS = (
    Hook(
        f"{experts.MODULE}:replace_parameter",
        _replace_parameter,
        ("layer", "param_name", "new_tensor"),
    ),
    Hook(f"{experts.METHOD}.create_weights", model.create_weights, ("layer",)),
    experts.APPLY,
)


def _layers(loaded: LoadedModel) -> Iterator[ExpertLayer]:
    """A layer that is declined keeps its backend, so that is the last reason to give."""
    # Calibration times Triton's backend, which says nothing of a gain over any other.
    may_move = session.is_chosen(model.NAME) and not session.is_candidate(model.NAME)
    for name, module in experts.modules(loaded):
        layer = experts.describe(name, module, model.kernel_unsupported_reason)
        reason = model.unsupported_reason(loaded, layer)
        # vLLM gives a layer its kernel after loading. Until then, the layer can change backends.
        if not reason and not (may_move and module.quant_method.moe_kernel is None):
            reason = experts.backend_unsupported_reason(module)
        yield replace(layer, unsupported_reason=reason)


def benchmarks(route: str, loaded: LoadedModel) -> Iterator[Benchmark]:
    return model.benchmarks("vllm", loaded, _layers(loaded))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(loaded, _layers(loaded))


def preallocate(loaded: LoadedModel) -> None:
    with loading.building(loaded.device):  # Weights that lose their padding are made anew.
        model.preallocate(loaded, _layers(loaded), vllm_backend.use_triton)


def attach(route: str, loaded: LoadedModel) -> model.PackedExperts:
    return model.PackedExperts(loaded, _layers(loaded))


def release_unserved(loaded: LoadedModel) -> None:
    """Restores the backend of a layer that was declined after loading, as by the self-check."""
    for _, module in experts.modules(loaded):
        if find(module) is None and vllm_backend.was_moved(module):
            with loaded.weights_pool():
                vllm_backend.use_stock(module)
