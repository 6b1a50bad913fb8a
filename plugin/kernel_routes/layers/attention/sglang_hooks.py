"""Gives a model that sglang_backend.py has taken over its backend, and its packed pool."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from kernel_routes.engines.hooks import Hook
from kernel_routes.formats.kv_cache import PackedKVCache, slot_bytes
from kernel_routes.layers.attention.paged import PagedAttention

Original = Callable[..., Any]
# The host sets the pace of prefill graphs up to this size, so those capture the cache write.
MOST_CAPTURED_PREFILL_TOKENS = 1024
_ATTRIBUTE = "_kernel_routes_paged_attention"


def register(model: nn.Module, attention: PagedAttention) -> None:
    setattr(model, _ATTRIBUTE, attention)


def attention_of(model: nn.Module) -> PagedAttention | None:
    """None for a model on SGLang's own backend, as a draft always is."""
    attention: PagedAttention | None = vars(model).get(_ATTRIBUTE)
    return attention


def packed_attention_of(model: nn.Module) -> PagedAttention | None:
    attention = attention_of(model)
    return attention if attention and attention.is_packed else None


def _build_backend(original: Original, *, model_runner: Any, **kwargs: Any) -> Any:
    """The server's backend keeps its name, by which a draft model finds its own."""
    attention = attention_of(model_runner.model)
    if attention is None:
        return original(model_runner=model_runner, **kwargs)
    from sglang.srt.layers.attention.attention_registry import attn_backend_wrapper

    from kernel_routes.layers.attention.sglang_backend import PagedBackend

    return attn_backend_wrapper(model_runner, PagedBackend(model_runner, attention))


def _pool_class(original: Original, configurator: Any, *, kind: str, default: type) -> Any:
    attention = packed_attention_of(configurator.model)
    if attention is None or kind != "mha":
        return original(configurator, kind=kind, default=default)
    from kernel_routes.layers.attention.sglang_pool import PackedTokenToKVPool

    return partial(PackedTokenToKVPool, overflow=attention.pools)


def _packed_share(head_size: int) -> float:
    return slot_bytes(head_size) / (4 * head_size)


def _price_tokens(original: Original, sizer: Any, kvc: Any) -> None:
    """A token's price includes a draft model's layers, which are not packed."""
    original(sizer, kvc)
    if packed_attention_of(kvc.model):
        own_bytes = sizer._compute_cell_size(kvc, sizer._num_layers)
        sizer._cell_size -= round(own_bytes * (1 - _packed_share(kvc.model_config.head_dim)))


def _price_tokens_with_windows(original: Original, sizer: Any, kvc: Any) -> None:
    """The bytes of a layer are a draft model's too, so a packed layer counts as a part of one."""
    original(sizer, kvc)
    if packed_attention_of(kvc.model):
        sizer._full_layers_num *= _packed_share(kvc.model_config.head_dim)
        sizer._swa_layers_num *= _packed_share(kvc.model_config.swa_head_dim)
        sizer._recompute_cell_size()


def _replaying(graphs: Any, tokens: int) -> AbstractContextManager[None]:
    attention = packed_attention_of(graphs.model_runner.model)
    return attention.replaying(tokens) if attention else nullcontext()


def _replay_decode(
    original: Original, graphs: Any, forward_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    with _replaying(graphs, forward_batch.batch_size * graphs.captured_req_width):
        return original(graphs, forward_batch, *args, **kwargs)


def _replay_prefill(original: Original, graphs: Any, forward_batch: Any, **kwargs: Any) -> Any:
    tokens = len(forward_batch.out_cache_loc)
    if tokens > MOST_CAPTURED_PREFILL_TOKENS:
        return original(graphs, forward_batch, **kwargs)
    with _replaying(graphs, tokens):
        return original(graphs, forward_batch, **kwargs)


def _resume(original: Original, manager: Any, request: Any) -> Any:
    """The pool comes back with any bytes. Padding reads them, and they may name pool entries."""
    from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE

    was_released = GPU_MEMORY_TYPE_KV_CACHE in manager.offload_tags
    result = original(manager, request)
    attention = packed_attention_of(manager.tp_worker.model_runner.model)
    if attention and was_released and GPU_MEMORY_TYPE_KV_CACHE not in manager.offload_tags:
        with torch.inference_mode():
            for layer in attention.layers.values():
                cache = layer.find_cache()
                assert isinstance(cache, PackedKVCache)
                cache.slots.zero_()
            for pool in attention.pools.values():
                pool.reset()
    return result


def _hook(target: str, wrapper: Original, *parameters: str) -> Hook:
    """Older releases, which are declined, may lack the target."""
    return Hook(f"sglang.srt.{target}", wrapper, parameters, optional=True, is_imported_late=True)


_SETUP = "model_executor.model_runner_components.attention_backend_setup"
_SIZERS = "model_executor.pool_configurator"
_DECODE_GRAPHS = "model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner"
_PREFILL_GRAPHS = "model_executor.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner"
_UPDATER = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_POOLS = "mem_cache.kv_cache_configurator:KVCacheConfigurator"
BACKEND = _hook(f"{_SETUP}:_build_resolved_backend", _build_backend, "model_runner")
HOOKS = (
    BACKEND,  # A plain cache needs only this one.
    _hook(f"{_POOLS}._resolve_kv_pool_class", _pool_class, "kind", "default"),
    _hook(f"{_SIZERS}:DefaultPoolConfigurator.__init__", _price_tokens, "kvc"),
    _hook(f"{_SIZERS}:HybridSWAPoolConfigurator.__init__", _price_tokens_with_windows, "kvc"),
    _hook(f"{_DECODE_GRAPHS}.execute", _replay_decode, "forward_batch"),
    _hook(f"{_PREFILL_GRAPHS}.execute", _replay_prefill, "forward_batch"),
    _hook(f"{_UPDATER}.resume_memory_occupation", _resume),
)
