"""packed-kv in vLLM."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from kernel_routes import selection
from kernel_routes.autotune.benchmark import Benchmark
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines import hooks
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.attention import vllm_hooks, vllm_layers
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.routes.packed_kv import autotune, vllm_exhaustion
from kernel_routes.routes.packed_kv import self_tests as tests
from kernel_routes.routes.packed_kv.model import NAME, WITHOUT_A_CACHE, Declined, PackedKV

HOOKS = (*vllm_hooks.HOOKS, *vllm_exhaustion.HOOKS)
# By model: why another stage of its pipeline keeps the engine's backend.
_of_other_stages: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


def _config() -> Any:
    from vllm.config import get_current_vllm_config

    return get_current_vllm_config()


def _unsupported_reason(loaded: LoadedModel) -> str | None:
    config = _config()
    if vllm_layers.are_taken_over(config, is_packed=True):
        return None
    if reason := vllm_layers.unsupported_reason(config, loaded, is_packed=True):
        return reason
    if reason := vllm_exhaustion.unsupported_reason(config):
        return reason
    settings = config.attention_config
    if (settings.backend or settings.backend_per_kind) and selection.is_left_to_auto(NAME):
        return f"the server names an attention backend; name {NAME} to use it instead"
    return _of_other_stages.get(loaded.model)


def _agree_with_stages(own_reason: str | None) -> str | None:
    """Their layers differ, but each tells the next how its steps went. So all pack, or none."""
    from vllm.distributed import get_pp_group

    stages = get_pp_group()
    reasons = [own_reason] * stages.world_size
    if stages.world_size > 1:
        dist.all_gather_object(reasons, own_reason, stages.cpu_group)
    found = (f"in pipeline stage {stage}, {each}" for stage, each in enumerate(reasons) if each)
    return next(found, None)


def _shapes(loaded: LoadedModel) -> list[AttentionShape]:
    if _unsupported_reason(loaded):
        return []
    config = _config()
    modules = vllm_layers.find(config).values()
    return list(dict.fromkeys(vllm_layers.shape_of(config, module) for module in modules))


def benchmarks(route: str, loaded: LoadedModel) -> Iterator[Benchmark]:
    return autotune.of("vllm", _shapes(loaded))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    shapes = _shapes(loaded)
    yield from tests.of(shapes)
    yield from tests.of_fused_rope(loaded.model, shapes, torch.bfloat16)


def choose_attention(loaded: LoadedModel) -> bool:
    """Says whether it has replaced the engine's backend."""
    modules = vllm_layers.find(_config())
    own_reason = _unsupported_reason(loaded) if modules else WITHOUT_A_CACHE.reason
    any_reason = _agree_with_stages(own_reason)
    if any_reason:
        if not own_reason:
            _of_other_stages[loaded.model] = any_reason
        return False
    from kernel_routes.layers.attention import vllm_backend

    for hook in HOOKS:  # They are optional only in a release that is declined.
        hooks.resolve(hook)
    vllm_backend.take_over(modules.values(), is_packed=True)
    return True


def attach(route: str, loaded: LoadedModel) -> PackedKV | Declined:
    config = _config()
    modules = vllm_layers.find(config)
    if not modules:
        return WITHOUT_A_CACHE
    if reason := _unsupported_reason(loaded):
        return Declined(tuple(modules), reason)
    from kernel_routes.layers.attention import vllm_backend
    from kernel_routes.layers.fusion import vllm_rope

    attention = vllm_backend.attach(config, modules, loaded)
    vllm_hooks.register(config, attention)
    vllm_exhaustion.prepare(attention)
    return PackedKV(attention, vllm_rope.fuse(config, loaded.model, modules))
