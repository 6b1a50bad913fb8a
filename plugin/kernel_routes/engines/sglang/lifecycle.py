"""Ties a Session to an SGLang model runner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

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
    if getattr(runner, "startup_weight_load", None) is not None:
        return "loading weights during start-up"
    return "--dcp-replicate-q-proj" if get_parallel().dcp_replicate_q_proj else None


def _initialize(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.runtime_context import get_exec, get_parallel

    if runner.is_draft_worker:
        return original(runner, *args, **kwargs)
    settings, parallel = get_exec(), get_parallel()
    is_invariant = settings.deterministic.enable_deterministic_inference
    Session(
        runner,
        "sglang",
        torch.device(runner.device),
        rank=parallel.pp_rank * parallel.tp_size + parallel.tp_rank,
        invariant_mode="--enable-deterministic-inference" if is_invariant else None,
    )
    return original(runner, *args, **kwargs)


def _size_kv_cache(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """By now a draft model has taken its memory too."""
    from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
    from sglang.srt.runtime_context import get_exec, get_model

    session = session_of(runner)
    if session is None or session.adopted:
        return original(runner, *args, **kwargs)
    offload = get_exec().offload
    loaded = LoadedModel(
        model=runner.model,
        ties_embeddings=getattr(runner.model_config.hf_text_config, "tie_word_embeddings", False),
        offloads_weights=offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        kv_room=_kv_room(runner),
        kv_floor=0,  # SGLang shortens the context to what the cache holds.
        # No CPU backup: waking repacks from the originals.
        weights_pool=partial(runner.memory_saver_adapter.region, GPU_MEMORY_TYPE_WEIGHTS),
        log=session.log,
        can_sleep=runner.memory_saver_adapter.enabled,
        storage_user=_storage_user(runner),
        has_dummy_weights=get_model().load_format == "dummy",
        has_draft_model=not runner.spec_algorithm.is_none(),
    )
    session.adopt(loaded)
    return original(runner, *args, **kwargs)


def _start_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with values.serving():
        result = original(*args, **kwargs)
    for session in all_sessions():
        session.after_warm_up()
    return result


START_UP = "sglang.srt.managers.scheduler:Scheduler.init_model_worker"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_UPDATES = (
    "update_weights_from_distributed",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
    "resume_memory_occupation",
)

HOOKS = (
    Hook(f"{_RUNNER}.initialize", _initialize),
    Hook(f"{_RUNNER}.alloc_memory_pool", _size_kv_cache),
    Hook(START_UP, _start_up),
    Hook(f"{_RUNNER}.forward", fresh_step),
    Hook(f"{_RUNNER}.finalize_startup_weight_load", weight_update, optional=True),
    *(Hook(f"{_UPDATER}.{method}", weight_update) for method in _UPDATES),
    Hook(f"{_UPDATER}.update_weights_from_disk", whole_update),
    # Without it an update has no known end, so one that does not fit stops the next step.
    Hook(f"{_UPDATER}.end_weight_update", whole_update, optional=True),
)
