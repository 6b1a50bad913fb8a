"""Finds vLLM's attention layers, and says whether the plugin's backend can take them over."""

from typing import Any

import torch
from torch import nn

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.attention import shape
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.models.common import kv_cache

# Their attributes say all that they compute.
_KNOWN_IMPLS = (
    "FlashAttentionImpl",
    "FlashInferImpl",
    "TritonAttentionImpl",
    "CPUAttentionBackendImpl",
)
# These propose chains of tokens, and write any cache of their own through the attention layer.
_CHAIN_DRAFTS = ("ngram", "ngram_gpu", "suffix", "eagle", "eagle3", "mtp", "draft_model")
_TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers"
_TILE_TOKENS = 16


def find(config: Any) -> dict[str, Any]:
    """The layers that cache tokens, by name, with a draft's. A recurrent state is no such cache."""
    from vllm.config import get_layers_from_vllm_config
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    modules = get_layers_from_vllm_config(config, AttentionLayerBase)
    return {
        name: module
        for name, module in modules.items()
        if not module.get_attn_backend().is_ssm()
        and getattr(module, "attn_type", None) not in ("encoder", "encoder_only")
    }


def _lets_backends_lay_out_pages() -> bool:
    from vllm.v1.attention.backend import AttentionBackend

    return hasattr(AttentionBackend, "customize_spec")


def are_taken_over(config: Any, *, is_packed: bool) -> bool:
    if not _lets_backends_lay_out_pages():
        return False
    name = "PackedBackend" if is_packed else "PlainBackend"
    backends = (module.get_attn_backend() for module in find(config).values())
    return any(
        backend.__module__.startswith("kernel_routes.") and backend.__name__ == name
        for backend in backends
    )


def flash_attention_version(head_size: int, *, has_sinks: bool) -> int | None:
    """Of vLLM's kernel for prefill, or None if it has none for such a layer on this GPU."""
    from vllm.v1.attention.backends import fa_utils

    if has_sinks and not fa_utils.flash_attn_supports_sinks():
        return None
    version: int | None = fa_utils.get_flash_attn_version(head_size=head_size, has_sinks=has_sinks)
    return version


def shape_of(config: Any, module: Any) -> AttentionShape:
    from vllm.v1.attention.backend import max_decode_query_len

    return AttentionShape(
        query_heads=module.num_heads,
        kv_heads=module.num_kv_heads,
        head_size=module.head_size,
        page_size=module.get_kv_cache_config(config).spec.block_size,
        window=module.sliding_window,
        max_query_length=max_decode_query_len(config),
    )


def _unsupported_setting(config: Any) -> str | None:
    parallel = config.parallel_config
    cache = config.cache_config
    drafting = config.speculative_config
    method = drafting and drafting.method
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    has_odd_blocks = cache.user_specified_block_size and cache.block_size % _TILE_TOKENS
    settings = {
        "KV offloading": cache.kv_offloading_size,
        "a KV connector": config.kv_transfer_config,
        "context parallelism": context_ranks > 1,
        "micro-batching": parallel.use_ubatching,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        f"a block size that is no multiple of {_TILE_TOKENS}": has_odd_blocks,
        f"speculation by {method}": drafting and method not in _CHAIN_DRAFTS,
        "adaptive verification": drafting and drafting.enable_adaptive_verification,
        "attention that is not causal": config.attention_config.use_non_causal,
        "attention in both directions within an image": config.model_config.is_mm_prefix_lm,
    }
    return next((f"the server uses {name}" for name, is_on in settings.items() if is_on), None)


def _unsupported_layer(module: Any, loaded: LoadedModel, is_packed: bool) -> str | None:
    from vllm.model_executor.layers.attention import Attention

    if module.get_attn_backend().is_mla():
        return shape.unsupported_reason(torch.bfloat16, 0, 0, is_mla=True)
    if type(module) is not Attention:
        return f"{type(module).__name__} is not vLLM's ordinary attention layer"
    if module.kv_cache_dtype not in ("auto", str(module.act_dtype).removeprefix("torch.")):
        served = "bfloat16 is packed" if is_packed else "the model's type is served"
        return f"its KV cache is in {module.kv_cache_dtype}, and only {served}"
    sizes = module.head_size, module.head_size_v
    if reason := shape.unsupported_reason(module.act_dtype, *sizes, is_packed=is_packed):
        return reason
    impl = module.impl
    if type(impl).__name__ not in _KNOWN_IMPLS:
        return f"it runs on {type(impl).__name__}"
    if module.kv_cache_update_bypass:
        return "the model writes the cache itself"
    if impl.alibi_slopes is not None:
        return "it uses ALiBi"
    if getattr(impl, "chunk_lookback", -1) != -1:
        return "it attends within chunks"
    has_sinks = impl.sinks is not None
    needs_flash = loaded.device.type == "cuda" and not loaded.is_invariant
    if needs_flash and not flash_attention_version(module.head_size, has_sinks=has_sinks):
        return "vLLM's FlashAttention, which runs prefill, cannot serve it on this GPU"
    return None


def _unsupported_model(config: Any, model: nn.Module) -> str | None:
    modules = [kind.__module__ for kind in type(model).__mro__]
    if not modules[0].startswith("vllm."):
        return f"{type(model).__name__} is not one of vLLM's own classes"
    if hasattr(model, "get_model_state_cls"):
        return f"{type(model).__name__} prepares its own attention, which may not be causal"
    if any(module.startswith(_TRANSFORMERS_BACKEND) for module in modules):
        return None  # A Transformers model cannot see vLLM's cache.
    return kv_cache.unsupported_reason(config.model_config.hf_text_config.model_type)


def unsupported_reason(config: Any, loaded: LoadedModel, *, is_packed: bool) -> str | None:
    if not _lets_backends_lay_out_pages():
        return "this release of vLLM does not let a backend lay out its pages"
    for module in find(config).values():
        if reason := _unsupported_layer(module, loaded, is_packed):
            return reason
    drafting = config.speculative_config
    if drafting and drafting.method == "draft_model":
        draft_type = drafting.draft_model_config.hf_text_config.model_type
        if reason := kv_cache.unsupported_reason(draft_type):
            return reason
    return _unsupported_setting(config) or _unsupported_model(config, loaded.model)
