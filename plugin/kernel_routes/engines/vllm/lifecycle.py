"""Ties a Session to a vLLM worker."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch

from kernel_routes import envs
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.place import Place, groups_of
from kernel_routes.engines.session import Session, all_sessions, build_model, fresh_step, session_of
from kernel_routes.engines.vllm import metrics, updates
from kernel_routes.weights import activity, values

# vLLM profiles activations and graphs only after the routes are attached, so this is an estimate.
_ACTIVATION_SHARE = 0.1
_DRAFTS_WITH_NO_MODEL = ("ngram", "ngram_gpu", "suffix")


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


def _storage_user(config: Any) -> str | None:
    transfer = config.weight_transfer_config
    if transfer is not None and transfer.backend not in updates.LOADING_TRANSFERS:
        return f"weight transfer by {transfer.backend}"
    if getattr(config.parallel_config, "enable_elastic_ep", False):
        return "elastic scaling"
    return None


def _place(worker: Any) -> Place:
    from vllm.distributed import get_pp_group, get_tp_group

    return Place(
        leads_stage=get_tp_group().rank_in_group == 0,
        stage=get_pp_group().rank_in_group,
        stages=get_pp_group().world_size,
        replica=worker.parallel_config.data_parallel_rank,
        groups=groups_of(get_tp_group(), get_pp_group()),
    )


def _describe(worker: Any, log: logging.Logger, model: torch.nn.Module) -> LoadedModel:
    from vllm.distributed import get_pp_group

    config = worker.vllm_config
    settings = worker.model_config
    offload = config.offload_config
    drafting = config.speculative_config
    return LoadedModel(
        model=model,
        ties_embeddings=getattr(settings.hf_text_config, "tie_word_embeddings", False),
        offloads_weights=bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
        kv_room=0,
        kv_floor=0,
        weights_pool=partial(worker._maybe_get_memory_pool_context, tag="weights"),
        log=log,
        can_sleep=settings.enable_sleep_mode or getattr(settings, "enable_cumem_allocator", False),
        storage_user=_storage_user(config),
        storage_owner="the weight cache" if worker.load_config.load_format == "ipc_cache" else None,
        has_draft_model=drafting is not None and drafting.method not in _DRAFTS_WITH_NO_MODEL,
        is_last_stage=get_pp_group().is_last_rank,
    )


def _attach(worker: Any) -> None:
    from vllm.config import set_current_vllm_config

    session = session_of(worker)
    if session is None or session.attached:
        return
    with set_current_vllm_config(worker.vllm_config):
        loaded = _describe(worker, session.log, worker.get_model())
        loaded.kv_room = _kv_room(worker)
        loaded.kv_floor = _kv_floor(worker)
        session.attach(loaded)


def _load_model(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.config import set_current_vllm_config

    session = Session(worker, "vllm", worker.device, worker.rank, envs.vllm_invariant_mode())
    session.place = _place(worker)
    session.describe = partial(_describe, worker, session.log)
    session.conclude_update = partial(updates.conclude, worker)
    result = original(worker, *args, **kwargs)
    with set_current_vllm_config(worker.vllm_config):
        session.choose_attention(_describe(worker, session.log, worker.get_model()))
    return result


def _after_loading(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Packs the weights that are still open, since vLLM measures the model's memory next."""
    result = original(*args, **kwargs)
    values.flush_all()
    return result


def _size_kv_cache(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    _attach(worker)
    with activity.serving():
        return original(worker, *args, **kwargs)


def _warm_up(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    _attach(worker)  # A model with no KV cache comes straight here.
    with activity.serving():
        result = original(worker, *args, **kwargs)
    if session := session_of(worker):
        session.after_warm_up()
    return result


def _plan_fingerprint(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """A saved start-up plan fixes the KV cache's size, and knows nothing of the routes' memory."""
    nbytes = sum(session.extra_bytes() for session in all_sessions())
    return original(*args, **kwargs) + (f"-{nbytes}" if nbytes else "")


_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_LOADER = "vllm.model_executor.model_loader.base_loader"
WORKERS = (_WORKER, "vllm.v1.worker.cpu_worker:CPUWorker")

HOOKS = (
    Hook(f"{_WORKER}.load_model", _load_model),
    *(Hook(f"{w}.determine_available_memory", _size_kv_cache) for w in WORKERS),
    *(Hook(f"{w}.compile_or_warm_up_model", _warm_up) for w in WORKERS),
    Hook(f"{_WORKER}.execute_model", fresh_step),
    Hook("vllm.v1.worker.startup_plan:compute_plan_fingerprint", _plan_fingerprint, optional=True),
    Hook(f"{_LOADER}:initialize_model", build_model),
    Hook(f"{_LOADER}:process_weights_after_loading", _after_loading),
    *updates.HOOKS,
    *metrics.HOOKS,
)
