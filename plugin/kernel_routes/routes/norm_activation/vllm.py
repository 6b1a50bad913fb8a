"""norm-activation in vLLM. Its Transformers backend builds the same classes."""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import fx, nn

from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.engines import hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.fusion import chain  # noqa: F401  A cached graph needs its op.
from kernel_routes.layers.norm import layer
from kernel_routes.routes.norm_activation import model
from kernel_routes.routes.norm_activation.model import (
    Found,
    LayerClasses,
    NormActivation,
    host_time_reason,
)

_LAYERS = "vllm.model_executor.layers"
_ALL_REDUCE_PASSES = ("fuse_allreduce_rms", "enable_sp")
_ROPE_PASSES = ("enable_qk_norm_rope_fusion",)
_WITH_ROPE = ("use_fused_qk_norm_rope_gate", "fused_qk_norm_rope_kv_insert")
# On a GPU, Qwen3.5 is not compiled, and has a zero-centered norm that is no subclass of Gemma's.
_QWEN3_5_NORM = Hook(
    "vllm.models.qwen3_5.nvidia.model:Qwen3_5RMSNorm.forward", layer.forward, ("x", "residual")
)


def _compile(
    original: Callable[..., Any], backend: Any, graph: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    from kernel_routes.layers.fusion.graph import fuse_adds, fuse_chains

    fuse_adds(graph)
    fuse_chains(graph)
    return original(backend, graph, *args, **kwargs)


HOOKS = (
    *(
        Hook(f"{_LAYERS}.layernorm:{name}.forward", layer.forward)
        for name in ("RMSNorm", "GemmaRMSNorm")
    ),
    *(
        Hook(f"{_LAYERS}.activation:{name}.forward", layer.forward)
        for name in ("SiluAndMul", "GeluAndMul")
    ),
    Hook(
        "vllm.compilation.backends:VllmBackend.__call__",
        _compile,
        ("graph",),
        is_imported_late=True,
    ),
)


def fused_by(name: str) -> str:
    partner = "RoPE" if name in _ROPE_PASSES else "an all-reduce"
    return f"vLLM's {name} pass may fuse it with {partner}"


def _is_compiled(config: Any) -> bool:
    from vllm.config import CompilationMode

    return bool(config.compilation_config.mode == CompilationMode.VLLM_COMPILE)


def _fused_by_the_model(found: Found) -> str | None:
    """Such a model reads the norm's weight, and does not call it."""
    parent = found.parent
    if found.is_of_queries_or_keys and any(getattr(parent, flag, False) for flag in _WITH_ROPE):
        return model.WITH_ROPE
    takes_partial_sums = getattr(found.module, "reduce_inputs", False)
    if takes_partial_sums or (found.is_norm and getattr(parent, "mlp_output_is_partial", False)):
        return "the model fuses it with an all-reduce"
    return None


def _unsupported_reason(config: Any, found: Found) -> str | None:
    """vLLM keeps a layer that it fuses: its passes match its own norm, and would not find ours."""
    if reason := _fused_by_the_model(found):
        return reason
    if not _is_compiled(config):
        # vLLM has no kernel for Gemma's norm, and takes many launches over it.
        has_kernel = "Gemma" not in type(found.module).__name__
        is_eager = config.model_config.enforce_eager and config.device_config.device_type == "cuda"
        return host_time_reason(found, has_graphs=not is_eager) if has_kernel else None
    passes: tuple[str, ...] = ()
    if found.is_of_queries_or_keys:
        passes = _ROPE_PASSES
    elif found.is_on_residual_stream and config.parallel_config.tensor_parallel_size > 1:
        passes = _ALL_REDUCE_PASSES
    for name in passes:
        if getattr(config.compilation_config.pass_config, name, False):
            return fused_by(name)
    return None


def _unshare(root: nn.Module, kinds: tuple[type, ...]) -> None:
    """vLLM's registry hands one activation to all layers, and to any draft model."""
    for parent in list(root.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in kinds:
                setattr(parent, name, copy.copy(child))


def _hook_model_norms() -> tuple[type[nn.Module], ...]:
    """Only if the model is in use: importing its code would slow every other start."""
    if _QWEN3_5_NORM.module not in sys.modules:
        return ()
    hooks.install(_QWEN3_5_NORM)
    kind, _ = hooks.resolve(_QWEN3_5_NORM)
    return (kind,)


def _engine(loaded: LoadedModel) -> model.Engine:
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
    from vllm.model_executor.layers.linear import LinearBase

    _unshare(loaded.model, (SiluAndMul, GeluAndMul))
    zero_centered = GemmaRMSNorm, *_hook_model_norms()
    classes = LayerClasses(LinearBase, RMSNorm, zero_centered, SiluAndMul, GeluAndMul)
    config = get_current_vllm_config()
    return model.Engine(classes, partial(_unsupported_reason, config), _is_compiled(config))


def self_tests(route: str, loaded: LoadedModel) -> Iterator[SelfTest]:
    return model.self_tests(loaded, _engine(loaded))


def attach(route: str, loaded: LoadedModel) -> NormActivation:
    return NormActivation(loaded, _engine(loaded))
