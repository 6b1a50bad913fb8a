"""Ties a Session to an SGLang model runner."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernel_routes.engines import metrics
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.place import Place, groups_of
from kernel_routes.engines.session import Session, all_sessions, build_model, fresh_step, session_of
from kernel_routes.engines.sglang import updates
from kernel_routes.engines.updates import run as run_update
from kernel_routes.weights import activity, values


def _kv_room(runner: Any) -> int:
    """SGLang gives the KV cache what is free, less a share of what was free before loading."""
    from sglang.srt.runtime_context import get_schedule
    from sglang.srt.utils import get_available_gpu_memory

    slack_gib = runner.pre_model_load_memory * (1 - get_schedule().mem_fraction_static)
    return int((get_available_gpu_memory(runner.device, runner.gpu_id) - slack_gib) * 2**30)


def _storage_user(runner: Any) -> str | None:
    from sglang.srt.runtime_context import get_model, get_parallel

    model = get_model()
    if model.remote_instance_weight_loader_start_seed_via_transfer_engine or (
        model.load_format == "remote_instance"
    ):
        return "serving weights to other instances"
    if getattr(model, "is_startup_weight_load_overlap", False):
        return "loading weights during start-up"
    return "--dcp-replicate-q-proj" if get_parallel().dcp_replicate_q_proj else None


def _describe(runner: Any, log: logging.Logger, model: torch.nn.Module) -> LoadedModel:
    from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
    from sglang.srt.runtime_context import get_exec, get_model, get_parallel

    offload = get_exec().offload
    drafting = runner.spec_algorithm
    has_cache = getattr(get_model(), "weight_cache_mode", "off") != "off"
    return LoadedModel(
        model=model,
        ties_embeddings=getattr(runner.model_config.hf_text_config, "tie_word_embeddings", False),
        offloads_weights=offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        kv_room=0,
        kv_floor=0,  # SGLang shortens the context to what the cache holds.
        # No CPU backup: waking repacks from the unpacked weights.
        weights_pool=partial(runner.memory_saver_adapter.region, GPU_MEMORY_TYPE_WEIGHTS),
        log=log,
        runner=runner,
        can_sleep=runner.memory_saver_adapter.enabled,
        storage_user=_storage_user(runner),
        storage_owner="the weight cache" if has_cache else None,
        has_draft_model=not (drafting.is_none() or drafting.is_ngram()),
        is_last_stage=get_parallel().pp_rank == get_parallel().pp_size - 1,
    )


def _initialize(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.runtime_context import get_exec, get_observability, get_parallel

    if runner.is_draft_worker:
        return original(runner, *args, **kwargs)
    settings = get_exec()
    parallel = get_parallel()
    is_invariant = settings.deterministic.enable_deterministic_inference
    session = Session(
        runner,
        "sglang",
        torch.device(runner.device),
        rank=parallel.pp_rank * parallel.tp_size + parallel.tp_rank,
        invariant_mode="--enable-deterministic-inference" if is_invariant else None,
    )
    replica = getattr(runner, "ps", parallel).dp_rank or 0  # 0.5.17 keeps it on the runner.
    is_elastic = settings.moe.elastic_ep_backend  # A rank may then start while the others serve.
    session.place = Place(
        leads_stage=parallel.tp_rank == 0,
        stage=parallel.pp_rank,
        stages=parallel.pp_size,
        replica=replica,
        groups=() if is_elastic else groups_of(parallel.tp_group, parallel.pp_group),
    )
    if get_observability().enable_metrics:  # SGLang's /metrics gathers every process's gauges.
        session.on_change = lambda: metrics.publish(session.samples())
    session.describe = partial(_describe, runner, session.log)
    result = original(runner, *args, **kwargs)
    values.flush_all()
    return result


def _size_kv_cache(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """By now a draft model has taken its memory too."""
    session = session_of(runner)
    if session is not None and not session.attached:
        loaded = _describe(runner, session.log, runner.model)
        loaded.kv_room = _kv_room(runner)
        session.choose_attention(loaded)
        session.attach(loaded)
    return original(runner, *args, **kwargs)


def _finish_loading(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return run_update(partial(original, *args, **kwargs), is_whole=False)


def _start_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with activity.serving():
        result = original(*args, **kwargs)
    for session in all_sessions():
        session.after_warm_up()
    return result


START_UP = "sglang.srt.managers.scheduler:Scheduler.init_model_worker"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"

HOOKS = (
    Hook(f"{_RUNNER}.initialize", _initialize),
    Hook(f"{_RUNNER}.alloc_memory_pool", _size_kv_cache),
    Hook(START_UP, _start_up),
    Hook(f"{_RUNNER}.forward", fresh_step),
    Hook(f"{_RUNNER}.finalize_startup_weight_load", _finish_loading, optional=True),
    Hook("sglang.srt.model_loader.loader:_initialize_model", build_model),
    *updates.HOOKS,
)
