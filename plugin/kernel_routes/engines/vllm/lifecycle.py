"""Ties a Session to a vLLM worker."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import psutil
import torch

from kernel_routes import envs
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.session import (
    Session,
    all_sessions,
    fresh_step,
    session_of,
    weight_update,
    whole_update,
)
from kernel_routes.weights import values

# vLLM profiles activations and graphs only after the weights are settled, so this stands in.
_ACTIVATION_SHARE = 0.1


def _kv_room(worker: Any) -> int:
    if worker.device.type != "cuda":
        return int(psutil.virtual_memory().available * (1 - _ACTIVATION_SHARE))
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(worker.device)
    at_start = worker.init_snapshot.free_memory
    budget = at_start if worker.cache_config.kv_cache_memory_bytes else worker.requested_memory
    return int(budget * (1 - _ACTIVATION_SHARE) - (at_start - free))


def _kv_floor(worker: Any) -> int:
    """vLLM refuses to start unless one request of full length fits."""
    if fixed := worker.cache_config.kv_cache_memory_bytes:
        return int(fixed)
    if worker.model_config.original_max_model_len == -1:  # The length is fitted to the cache.
        return 0
    by_name = getattr(worker, "get_kv_cache_layer_configs", None) or worker.get_kv_cache_spec
    layers = by_name().values()
    return sum(layer.max_memory_usage_bytes(worker.vllm_config) for layer in layers)


def _adopt(worker: Any) -> None:
    from vllm.config import set_current_vllm_config

    session = session_of(worker)
    if session is None or session.adopted:
        return
    offload = worker.vllm_config.offload_config
    transfer = worker.vllm_config.weight_transfer_config
    with set_current_vllm_config(worker.vllm_config):
        loaded = LoadedModel(
            model=worker.get_model(),
            ties_embeddings=getattr(
                worker.model_config.hf_text_config, "tie_word_embeddings", False
            ),
            offloads_weights=bool(
                offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
            ),
            kv_room=_kv_room(worker),
            kv_floor=_kv_floor(worker),
            weights_pool=partial(worker._maybe_get_memory_pool_context, tag="weights"),
            log=session.log,
            can_sleep=worker.model_config.enable_sleep_mode
            or getattr(worker.model_config, "enable_cumem_allocator", False),
            storage_user=None if transfer is None else "weight transfer",
            has_dummy_weights=worker.load_config.load_format == "dummy",
            has_draft_model=worker.vllm_config.speculative_config is not None,
        )
        session.adopt(loaded)


def _load_model(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    Session(worker, "vllm", worker.device, worker.rank, envs.vllm_invariant_mode())
    return original(worker, *args, **kwargs)


def _size_kv_cache(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    _adopt(worker)
    with values.serving():
        return original(worker, *args, **kwargs)


def _warm_up(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    _adopt(worker)  # A model with no KV cache comes straight here.
    with values.serving():
        result = original(worker, *args, **kwargs)
    if session := session_of(worker):
        session.after_warm_up()
    return result


def _plan_fingerprint(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """A saved start-up plan fixes the KV cache's size, and knows nothing of the routes' memory."""
    nbytes = sum(session.extra_bytes() for session in all_sessions())
    return original(*args, **kwargs) + (f"-{nbytes}" if nbytes else "")


def _suspend(original: Callable[..., None], backend: Any, discardable: Iterable[int] = ()) -> None:
    """Waking repacks, so the copies need no backup in host memory."""
    ours = {copy.data_ptr() for session in all_sessions() for copy in session.copies()}
    original(backend, ours.union(discardable))


_WORKER = "vllm.v1.worker.gpu_worker:Worker"
WORKERS = (_WORKER, "vllm.v1.worker.cpu_worker:CPUWorker")

HOOKS = (
    Hook(f"{_WORKER}.load_model", _load_model),
    *(Hook(f"{w}.determine_available_memory", _size_kv_cache) for w in WORKERS),
    *(Hook(f"{w}.compile_or_warm_up_model", _warm_up) for w in WORKERS),
    Hook(f"{_WORKER}.execute_model", fresh_step),
    *(Hook(f"{_WORKER}.{method}", weight_update) for method in ("update_weights", "wake_up")),
    *(Hook(f"{_WORKER}.{m}", whole_update) for m in ("reload_weights", "finish_weight_update")),
    Hook("vllm.v1.worker.startup_plan:compute_plan_fingerprint", _plan_fingerprint, optional=True),
    Hook(
        "vllm.device_allocator.sleep_mode_backend:CuMemBackend.suspend",
        _suspend,
        ("discardable",),
        optional=True,
    ),
)
