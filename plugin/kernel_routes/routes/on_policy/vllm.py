"""on-policy in vLLM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes import envs
from kernel_routes.engines import hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.attention import layer
from kernel_routes.layers.linear.vllm import tp_transport
from kernel_routes.models.common import matching
from kernel_routes.routes.on_policy import (
    engine_model,
    model,
    vllm_checkpoints,
    vllm_sampling,
    vllm_updates,
)

Original = Callable[..., Any]


def configure() -> None:
    """Turns batch invariance on before vLLM builds its config. The CPU has no such mode."""
    from vllm.platforms import current_platform

    if current_platform.is_cuda():
        envs.default_to_vllm_invariant_mode()


def _forward(module: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    return layer.find(module).run(module, hidden_states, positions)


def _forward_in_transformers(
    module: Any, hidden_states: Tensor, position_ids: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """vLLM runs Llama and Qwen2 on Transformers' classes, as a batch of one."""
    return layer.find(module).run(module, hidden_states[0], position_ids[0])[None], None


def _token_logprobs(original: Original, logits: Tensor, token_ids: Tensor) -> Any:
    route = model.running()
    return route.log_softmax(logits, token_ids) if route else original(logits, token_ids)


def _apply_temperature(
    original: Original, logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor
) -> None:
    """Triton's division is not correctly rounded."""
    if model.running() is None:
        original(logits, expanded_idx_mapping, temperature)
    else:
        of_rows = temperature[expanded_idx_mapping, None]
        logits.div_(of_rows.where(of_rows != 0, 1))


def _on_one_device(target: str, wrapper: Original, parameters: tuple[str, ...]) -> Hook:
    """The hook is optional, but `check_settings` requires those of the device in use."""
    return Hook(f"vllm.v1.{target}", wrapper, parameters, optional=True, is_imported_late=True)


_SCORED = ("logits", "token_ids")
_HOOKS_ON = {
    "cuda": (
        _on_one_device(
            "worker.gpu.sample.logprob:compute_token_logprobs", _token_logprobs, _SCORED
        ),
        _on_one_device(
            "worker.gpu.sample.prompt_logprob:compute_token_logprobs", _token_logprobs, _SCORED
        ),
        _on_one_device(
            "worker.gpu.sample.states:apply_temperature",
            _apply_temperature,
            ("logits", "expanded_idx_mapping", "temperature"),
        ),
    ),
    "cpu": (_on_one_device("worker.cpu.logprob:compute_token_logprobs", _token_logprobs, _SCORED),),
}
HOOKS = (
    *_HOOKS_ON["cuda"],
    *_HOOKS_ON["cpu"],
    *vllm_checkpoints.HOOKS,
    *vllm_sampling.HOOKS,
    *vllm_updates.HOOKS,
)


def check_settings(worker: Any) -> None:
    config = worker.vllm_config
    settings = worker.model_config
    cache = config.cache_config.cache_dtype
    is_plain_cache = cache in ("auto", str(settings.dtype).removeprefix("torch."))
    logit_types = settings.dtype, torch.float32
    is_processed = vllm_sampling.reports_after_sampling(settings)
    watermark = getattr(config, "watermark_config", None)
    takes_images = matching.is_wrapper(settings.hf_config) and not (
        settings.multimodal_config is None or settings.multimodal_config.language_model_only
    )
    refused = {
        "image inputs: add --language-model-only": takes_images,
        "quantization": settings.quantization,
        f"--kv-cache-dtype {cache}": not is_plain_cache,
        f"logits in {settings.head_dtype}": settings.head_dtype not in logit_types,
        "a watermark in its processed log-probabilities": is_processed and watermark,
        "--masked-token-ids": getattr(settings, "masked_token_ids", None),
        "LoRA": config.lora_config,
        "a KV connector, whose cache outlives a weight update": config.kv_transfer_config,
        "speculative decoding": config.speculative_config,
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
    }
    model.check_settings("vllm", settings.hf_config, settings.dtype, refused)
    model.check_fingerprints(None if settings.enforce_eager else "--enforce-eager")
    for hook in _HOOKS_ON[worker.device.type]:
        hooks.resolve(hook)
    if is_processed:
        hooks.resolve(vllm_sampling.SAMPLER_HOOKS[worker.device.type])


def _describe(module: Any) -> tuple[Original, int, int]:
    is_vllms = type(module).__module__.startswith("vllm.")
    forward: Original = _forward if is_vllms else _forward_in_transformers
    return forward, module.attn.num_heads, module.attn.num_kv_heads


def _read_attention(block: Any) -> engine_model.Attention:
    attn = block.attn
    soft_cap = getattr(attn.impl, "logits_soft_cap", None) or None
    is_causal = attn.attn_type == "decoder"
    return engine_model.Attention(attn.impl.scale, is_causal, attn.sliding_window, soft_cap)


def _read_experts(mlp: Any) -> engine_model.Experts:
    router = mlp.experts.router
    return engine_model.Experts(router.global_num_experts, router.top_k, router.renormalize)


def _read_logits(processor: Any) -> engine_model.Logits:
    return engine_model.Logits(processor.org_vocab_size, processor.scale, processor.soft_cap)


def attach(route: str, loaded: LoadedModel) -> model.OnPolicy:
    from vllm.config import get_current_vllm_config

    settings = get_current_vllm_config().model_config
    length = settings.max_model_len
    ranks = tp_transport(loaded)
    readers = engine_model.Readers(_read_attention, _read_experts, _read_logits)
    return model.OnPolicy(loaded, settings.hf_config, length, ranks, _describe, readers)
