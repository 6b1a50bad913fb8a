"""packed-kv in SGLang."""

from collections.abc import Iterator

import torch

from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.attention import sglang_hooks, sglang_layers
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.routes.packed_kv import autotune, sglang_exhaustion, sglang_metrics, sglang_pages
from kernel_routes.routes.packed_kv import self_tests as tests
from kernel_routes.routes.packed_kv.model import WITHOUT_A_CACHE, Declined, PackedKV

HOOKS = (*sglang_hooks.HOOKS, *sglang_exhaustion.HOOKS, *sglang_metrics.HOOKS)
configure = sglang_pages.configure


def _unsupported_reason(loaded: LoadedModel) -> str | None:
    of_layers = sglang_layers.unsupported_reason(loaded.runner, loaded.model)
    if of_layers not in (None, sglang_layers.NEEDS_LARGER_PAGES):
        return of_layers
    # Either of the next two reasons keeps the pages small, and is then the one to give.
    if reason := sglang_exhaustion.unsupported_reason():
        return reason
    return sglang_pages.overruled_reason(loaded.runner.server_args) or of_layers


def _shapes(loaded: LoadedModel) -> list[AttentionShape]:
    if _unsupported_reason(loaded):
        return []
    modules = sglang_layers.find(loaded.model).values()
    return list(dict.fromkeys(sglang_layers.shape_of(loaded.runner, each) for each in modules))


def benchmarks(route: str, loaded: LoadedModel) -> Iterator[Benchmark]:
    return autotune.of("sglang", _shapes(loaded))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    shapes = _shapes(loaded)
    yield from tests.of(shapes)
    yield from tests.of_fused_rope(loaded.model, shapes, torch.float32)


def attach(route: str, loaded: LoadedModel) -> PackedKV | Declined:
    """SGLang has yet to size its pool and to build its backend."""
    modules = sglang_layers.find(loaded.model)
    if not modules:
        return WITHOUT_A_CACHE
    reason = _unsupported_reason(loaded)
    if not (reason or loaded.is_invariant):
        reason = sglang_layers.unsupported_prefill(loaded.runner, loaded.device)
    if reason:
        return Declined(tuple(modules), reason)
    from kernel_routes.layers.attention import sglang_backend
    from kernel_routes.layers.fusion import sglang_rope

    attention = sglang_backend.take_over(loaded, is_packed=True)
    sglang_exhaustion.prepare(attention)
    layers = {name: (module, attention.layers[name]) for name, module in modules.items()}
    fusions = sglang_rope.fuse(loaded.model, layers)
    return PackedKV(attention, fusions, sglang_pages.notes(loaded.runner))
