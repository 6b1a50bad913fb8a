"""norm-activation in SGLang."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.norm import layer
from kernel_routes.routes.norm_activation import model
from kernel_routes.routes.norm_activation.model import (
    Found,
    LayerClasses,
    NormActivation,
    host_time_reason,
)

_LAYERS = "sglang.srt.layers"
_WITH_ROPE = ("use_table_qk_norm_rope", "use_fused_qk_norm_rope", "use_fused_qk_norm_rope_cpu")
_OWN_ROUNDING = ("cast_x_before_out_mul", "fp32_residual", "override_orig_dtype")


def _apply_qk_norm(
    original: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    q_norm: Any,
    k_norm: Any,
    head_dim: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """On a GPU, SGLang reads both weights here, and calls neither module."""
    if layer.find(q_norm) is None or layer.find(k_norm) is None:
        return original(q, k, q_norm, k_norm, head_dim, *args, **kwargs)
    q_heads, k_heads = (x.unflatten(-1, (x.shape[-1] // head_dim, head_dim)) for x in (q, k))
    return q_norm(q_heads).view(q.shape), k_norm(k_heads).view(k.shape)


_QK_PARAMETERS = ("q", "k", "q_norm", "k_norm", "head_dim")
HOOKS = (
    *(
        Hook(f"{_LAYERS}.layernorm:{name}.forward", layer.forward)
        for name in ("RMSNorm", "GemmaRMSNorm", "Gemma3RMSNorm")
    ),
    *(
        Hook(f"{_LAYERS}.activation:{name}.forward", layer.forward)
        for name in ("SiluAndMul", "GeluAndMul")
    ),
    Hook(
        f"{_LAYERS}.qk_norm:apply_qk_norm",
        _apply_qk_norm,
        _QK_PARAMETERS,
        optional=True,
        is_imported_late=True,
    ),
)


def _fuses_with_rope(attention: Any) -> bool:
    if hasattr(attention, "forward_prepare_cuda_fused"):  # Qwen3.5 and its successors.
        return bool(attention.attn_output_gate)
    return any(getattr(attention, flag, False) for flag in _WITH_ROPE)


def _unsupported_reason(is_on_gpu: bool, found: Found) -> str | None:
    from sglang.srt.model_executor import cuda_graph_config as graphs
    from sglang.srt.runtime_context import get_exec, get_parallel

    settings = get_exec()
    module, parent = found.module, found.parent
    if settings.deterministic.rl_on_policy_target is not None:
        return "--rl-on-policy-target fixes its rounding"
    if any(getattr(module, option, None) for option in _OWN_ROUNDING):
        return "the model asks for a rounding of its own"
    if found.is_of_queries_or_keys and _fuses_with_rope(parent):
        return model.WITH_ROPE
    fuses = getattr(settings.comm, "flashinfer_allreduce_fusion_backend", None) is not None
    if found.is_on_residual_stream and fuses and get_parallel().tp_size > 1:
        return "SGLang's FlashInfer backend may fuse it with an all-reduce"
    if not found.is_norm and getattr(getattr(parent, "dual_gemm", None), "mode", None) is not None:
        return "SGLang fuses it with the GEMM ahead of it"
    is_eager = graphs.check_cuda_graph_backend(graphs.Phase.DECODE, graphs.Backend.DISABLED)
    return host_time_reason(found, has_graphs=not (is_eager and is_on_gpu))


def _engine(loaded: LoadedModel) -> model.Engine:
    from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
    from sglang.srt.layers.layernorm import Gemma3RMSNorm, GemmaRMSNorm, RMSNorm
    from sglang.srt.layers.linear import LinearBase

    gemma = GemmaRMSNorm, Gemma3RMSNorm
    classes = LayerClasses(LinearBase, RMSNorm, gemma, SiluAndMul, GeluAndMul)
    return model.Engine(classes, partial(_unsupported_reason, loaded.device.type == "cuda"))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(loaded, _engine(loaded))


def attach(route: str, loaded: LoadedModel) -> NormActivation:
    return NormActivation(loaded, _engine(loaded))
