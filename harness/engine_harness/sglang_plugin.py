"""Lets SGLang run on the CPU, and lets a test see into its workers, which take no custom calls."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from engine_harness import probes, sglang_probes
from kernel_routes.engines.hooks import Hook, install_on_import

_SAVE_BUFFERS = "sglang.srt.managers.scheduler_components.weight_updater:_export_static_state"
_NATIVE_DRAFT_OPS = "sgl_kernel.speculative"
_GLM = "sglang.srt.models.glm4_moe:Glm4MoeForCausalLM"
_WHY_NOT_FUSED = f"{_GLM}.shared_experts_fusion_disable_reason"
_QWEN_FUSES = "sglang.srt.models.qwen2_moe:_qwen_fuses_on_this_platform"
_SAVES_STATES = "sglang.srt.arg_groups.mamba_hook:_platform_supports_mamba_cache_extra_buffer"


def _write_reports(*_: Any, **__: Any) -> None:
    draft = Path(os.environ["HARNESS_REPORTS"], f"{os.getpid()}.draft")
    draft.write_text(json.dumps(probes.reports()))
    draft.replace(draft.with_suffix(".json"))


def _without_pinning(factory: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)


def _ignore_pinning() -> None:
    """SGLang's LoRA layers and saved states pin memory, which takes a GPU."""
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor = _without_pinning(torch.tensor)
    torch.zeros = _without_pinning(torch.zeros)


def _seed_every_request() -> None:
    """As the deterministic mode does, which does not start on the CPU and has no hash there."""
    from sglang.srt.layers import sampler
    from sglang.srt.sampling import sampling_params_pool

    def hashed(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        return ((seeds.long() + positions)[:, None] * (2 * columns + 1) * 2654435761) % 2**32

    sampling_params_pool._deterministic = lambda: True
    sampler.murmur_hash32 = hashed


def _verify_drafts_with_triton() -> None:
    """As on an XPU. With TRITON_INTERPRET, those kernels run on the CPU."""
    from sglang.kernels.ops.speculative import cache_locs, spec_tree

    sys.modules[_NATIVE_DRAFT_OPS] = mock.Mock()  # This import needs it, and no call does.
    from sglang.kernels.ops.speculative import reconstruct_tree

    for module in (cache_locs, reconstruct_tree, spec_tree):
        module._is_xpu = True


def _then_wait(original: Callable[..., Any], model: Any) -> Any:
    """SGLang unmaps the buffers while it is still copying them, which faults on a busy GPU."""
    copies = original(model)
    torch.cuda.synchronize()
    return copies


def register() -> None:
    probes.register("sglang")
    for hook in sglang_probes.hooks():
        install_on_import(hook, required=True)
    if torch.cuda.is_available():
        install_on_import(Hook(_SAVE_BUFFERS, _then_wait), required=False)
    else:
        from sglang.srt.layers.rotary_embedding import base

        base._is_cpu = True
        if "HARNESS_LORA" in os.environ:
            _ignore_pinning()
        if "HARNESS_SEEDED_SAMPLER" in os.environ:
            _seed_every_request()
        if "HARNESS_NGRAM" in os.environ:
            _verify_drafts_with_triton()
        if "HARNESS_EXPERT_PARALLEL" in os.environ:
            from sglang.srt.layers.moe.token_dispatcher import standard

            standard.get_device = lambda: "cpu"  # Where it builds the map to this rank's experts.
        if "HARNESS_DELTA_NETS" in os.environ:  # It saves states for the prefix cache on GPUs only.
            install_on_import(Hook(_SAVES_STATES, lambda _: True), required=True)
            _ignore_pinning()
        if "HARNESS_FUSED_SHARED_EXPERTS" in os.environ:  # As it would on one GPU.
            install_on_import(Hook(_QWEN_FUSES, lambda _, on_cuda: on_cuda), required=True)
            install_on_import(Hook(_WHY_NOT_FUSED, lambda *_: None), required=True)
        if "HARNESS_MLA" in os.environ:
            from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

            # Its torch attention reads every key from the cache, as only the absorbed form may.
            absorbed = handlers.AttnForwardMethod.MLA
            handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)
    if "HARNESS_REPORTS" in os.environ:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        target = "sglang.srt.managers.scheduler.Scheduler.flush_cache"
        HookRegistry.register(target, _write_reports, HookType.BEFORE)
