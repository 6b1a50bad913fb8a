"""Top-k and top-p under on-policy in vLLM, where it reports log-probabilities after them."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernel_routes.engines.hooks import Hook
from kernel_routes.ops.truncation import cutoffs
from kernel_routes.routes.on_policy import model

Original = Callable[..., Any]
_log = logging.getLogger("vllm.kernel_routes")
# The settings of a generation config that leave the log-probabilities alone.
_HARMLESS_DEFAULTS = ("max_tokens", "skip_special_tokens")


def reports_after_sampling(settings: Any) -> bool:
    """Of a model config or a sampler."""
    return bool(settings.logprobs_mode.startswith("processed"))


def _widest_top_k(states: Any, requests: np.ndarray) -> int:
    """From the host's copies, which the CPU's sampler keeps under other names."""
    top_k = states.top_k_np if hasattr(states, "top_k_np") else states.top_k.np
    top_p = states.top_p_np if hasattr(states, "top_p_np") else states.top_p.np
    top_k, top_p = top_k[requests], top_p[requests]
    is_truncated = (top_k < states.vocab_size) | (top_p < 1)
    return int(top_k[is_truncated].max(initial=1))


def _sample_random(
    original: Original,
    sampler: Any,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping_np: np.ndarray,
    pos: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    has_topp_only_rows: bool,
    use_fused_sampler: bool,
) -> Any:
    batch = sampler, logits, expanded_idx_mapping, idx_mapping_np, pos
    is_truncated = top_k is not None or top_p is not None
    if not (is_truncated and model.running() and reports_after_sampling(sampler)):
        return original(*batch, top_k, top_p, has_topp_only_rows, use_fused_sampler)
    if top_k is None:
        top_k = torch.full_like(expanded_idx_mapping, logits.shape[1])
    widest = min(_widest_top_k(sampler.sampling_states, idx_mapping_np), logits.shape[1])
    logits.masked_fill_(logits < cutoffs(logits, top_k, top_p, widest), -torch.inf)
    return original(*batch, None, None, False, False)


@functools.cache  # Each of a server's endpoints asks for the defaults.
def _warn_of_ignored(settings: str) -> None:
    _log.warning(
        "%s ignores the generation config's %s, which would change the reported "
        "log-probabilities. Set what you want in each request, and in the trainer.",
        model.NAME,
        settings,
    )


def _sampling_defaults(original: Original, model_config: Any) -> dict[str, Any]:
    """A trainer knows only what its requests say, so the model's own defaults must not apply."""
    defaults: dict[str, Any] = original(model_config)
    if not reports_after_sampling(model_config):
        return defaults
    allowed = (*_HARMLESS_DEFAULTS, *model_config.override_generation_config)
    kept = {name: value for name, value in defaults.items() if name in allowed}
    if ignored := {name: value for name, value in defaults.items() if name not in kept}:
        _warn_of_ignored(str(ignored))
    return kept


def _sampler_hook(sampler: str) -> Hook:
    parameters = ("processed_logits", "expanded_idx_mapping", "idx_mapping_np", "pos")
    parameters_of_truncation = ("top_k", "top_p", "has_topp_only_rows", "use_fused_sampler")
    return Hook(
        f"vllm.v1.worker.{sampler}._sample_random",
        _sample_random,
        (*parameters, *parameters_of_truncation),
        optional=True,
        is_imported_late=True,
    )


SAMPLER_HOOKS = {
    "cuda": _sampler_hook("gpu.sample.sampler:Sampler"),
    "cpu": _sampler_hook("cpu.sampler:CPUSampler"),
}
HOOKS = (
    *SAMPLER_HOOKS.values(),
    Hook("vllm.config.model:ModelConfig.get_diff_sampling_param", _sampling_defaults),
)
