"""Finds SGLang's attention layers, and says whether the plugin's backend can take them over."""

from typing import Any

import torch
from torch import nn

from kernel_routes import packages
from kernel_routes.layers.attention import sglang_flash, shape
from kernel_routes.layers.attention.prefill import Softmax
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.models.common import kv_cache

NEEDS_LARGER_PAGES = (
    "with Triton attention and pages of one token, a request may set bidir_prefix_len; "
    "--page-size 16 rules that out"
)
_FIRST_RELEASE = "1.0.1"
# Their draft models keep a pool and a backend of their own.
_CHAIN_DRAFTS = ("NGRAM", "EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
# These read or lay out the pool's buffers themselves, or run attention in their own way.
_REFUSED_FLAGS = (
    "enable_flexkv",
    "enable_hierarchical_cache",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_lmcache",
    "enable_nvidia_megakernel",
    "enable_page_major_kv_layout",
    "enable_two_batch_overlap",
    "enable_unified_cache_external_linker",
    "enable_unified_memory",
    "prefill_only_disable_kv_cache",
    "radix_cache_backend",
)
_BACKEND_SETTINGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def find(model: nn.Module) -> dict[str, Any]:
    """The layers that cache tokens, by name. A recurrent state is no such cache."""
    from sglang.srt.layers.radix_attention import RadixAttention

    return {name: each for name, each in model.named_modules() if isinstance(each, RadixAttention)}


def _window_of(module: Any) -> int | None:
    """SGLang's size leaves out the query's own token."""
    return module.sliding_window_size + 1 if module.sliding_window_size > -1 else None


def shape_of(runner: Any, module: Any) -> AttentionShape:
    from sglang.srt.runtime_context import max_speculative_num_draft_tokens

    return AttentionShape(
        query_heads=module.tp_q_head_num,
        kv_heads=module.tp_k_head_num,
        head_size=module.head_dim,
        page_size=runner.page_size,
        window=_window_of(module),
        max_query_length=max_speculative_num_draft_tokens() or 1,
    )


def softmax_of(module: Any) -> Softmax:
    """A model passes its sinks with each call."""
    return Softmax(module.scaling, _window_of(module), module.logit_cap or 0.0, sinks=None)


def names_a_backend(server_args: Any) -> bool:
    from sglang.srt.arg_groups.overrides import caller_supplied

    return any(caller_supplied(server_args, setting) for setting in _BACKEND_SETTINGS)


def unsupported_setting(server_args: Any) -> str | None:
    """It may be asked while SGLang still resolves them. An unknown top k then counts as a tree."""
    from sglang.srt.arg_groups.model_override_base import resolved_view
    from sglang.srt.environ import envs

    settings = resolved_view(server_args)
    if settings.kv_cache_dtype not in ("auto", "bf16", "bfloat16"):
        return f"its KV cache is in {settings.kv_cache_dtype}, and only bfloat16 is packed"
    method = (settings.speculative_algorithm or "").upper()
    breadth = "speculative_ngram_max_bfs_breadth" if method == "NGRAM" else "speculative_eagle_topk"
    has_trees = method and getattr(settings, breadth) != 1
    context_ranks = (settings.attn_cp_size or 1) * (settings.dcp_size or 1)
    has_full_prefill_graphs = settings.cuda_graph_config.prefill.backend == "full"
    refused = {
        **{_flag(name): getattr(settings, name) for name in _REFUSED_FLAGS},
        "disaggregation": settings.disaggregation_mode != "null",
        "context parallelism": context_ranks > 1 or settings.enable_prefill_cp,
        "data-parallel attention": (settings.attn_dp_size or 1) > 1,
        "--kv-canary": settings.kv_canary != "none",
        "multi-item scoring, which has masks of its own": settings.enable_mis,
        "shared-context beam search": envs.SGLANG_ENABLE_BEAM_SHARED_CONTEXT_ATTENTION.get(),
        "diffusion decoding": settings.dllm_algorithm,
        "full prefill graphs, which capture attention": has_full_prefill_graphs,
        "a KV cache that is sized after capture": envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get(),
        f"speculation by {method}": method and method not in _CHAIN_DRAFTS,
        f"trees of draft tokens; {_flag(breadth)} 1 makes chains": has_trees,
        # The host then does not know the lengths in a prefill batch.
        "speculation with --enable-mixed-chunk": method and settings.enable_mixed_chunk,
    }
    return next((f"the server uses {name}" for name, is_on in refused.items() if is_on), None)


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def unsupported_config(config: Any, *, is_packed: bool = True) -> str | None:
    """By SGLang's ModelConfig alone."""
    from sglang.srt.layers.attention.qsa.config import is_qwen_qsa

    is_mla = config.attention_arch.name == "MLA"
    sizes = config.head_dim, config.v_head_dim
    if reason := shape.unsupported_reason(config.dtype, *sizes, is_mla=is_mla, is_packed=is_packed):
        return reason
    if config.attention_chunk_size:
        return "it attends within chunks"
    if is_qwen_qsa(config.hf_config):
        return "its attention is sparse"
    return kv_cache.unsupported_reason(config.hf_text_config.model_type)


def _unsupported_layer(runner: Any, module: Any, is_packed: bool) -> str | None:
    from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

    # Once it is loaded, a quantized checkpoint may have chosen another.
    dtype = getattr(runner, "kv_cache_dtype", runner.model_config.dtype)
    sizes = module.head_dim, module.v_head_dim
    is_mla = runner.use_mla_backend
    if reason := shape.unsupported_reason(dtype, *sizes, is_mla=is_mla, is_packed=is_packed):
        return reason
    if type(module) is not RadixAttention:
        return f"{type(module).__name__} is not SGLang's ordinary attention layer"
    refused = {
        "it attends to an encoder": module.is_cross_attention,
        "its attention is not causal": module.attn_type is not AttentionType.DECODER,
        "its results have a type of their own": module.out_dtype,
        "its window starts at a fixed token": module.window_anchor_at_start,
        "its scores depend on the position": module.xai_temperature_len > 0,
        "its soft cap is not a tanh": module.logit_capping_method != "tanh",
        "prefill graphs capture it": not module.use_prefill_attention_wrapper,
    }
    return next((reason for reason, applies in refused.items() if applies), None)


def _unsupported_model(runner: Any, model: nn.Module) -> str | None:
    from sglang.srt.runtime_context import attention_backends

    kind = type(model)
    if not kind.__module__.startswith("sglang."):
        return f"{kind.__name__} is not one of SGLang's own classes"
    if "triton" not in attention_backends():  # Only that backend has the masks below.
        return None
    if hasattr(model, "prepare_attn_masks"):
        return "it attends in both directions within an image"
    return NEEDS_LARGER_PAGES if runner.page_size == 1 else None


def unsupported_prefill(runner: Any, device: torch.device) -> str | None:
    """For a loaded model that is otherwise supported. This runs kernels."""
    if device.type == "cpu":
        return None
    has_sinks = runner.model_config.has_attention_sinks
    modules = find(runner.model).values()
    for kind in {(shape_of(runner, each), softmax_of(each).softcap) for each in modules}:
        if reason := sglang_flash.unsupported_reason(device, *kind, has_sinks=has_sinks):
            return reason
    return None


def unsupported_release() -> str | None:
    from packaging.version import Version

    release = packages.version("sglang") or "0"
    if Version(release) < Version(_FIRST_RELEASE):
        return f"it needs SGLang {_FIRST_RELEASE} or later, not {release}"
    return None


def unsupported_reason(runner: Any, model: nn.Module, *, is_packed: bool = True) -> str | None:
    """The model need only be built."""
    if reason := unsupported_release():
        return reason
    if reason := unsupported_config(runner.model_config, is_packed=is_packed):
        return reason
    if reason := unsupported_setting(runner.server_args):
        return reason
    for module in find(model).values():
        if reason := _unsupported_layer(runner, module, is_packed):
            return reason
    return _unsupported_model(runner, model)
