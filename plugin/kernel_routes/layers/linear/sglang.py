"""Where both linear routes meet SGLang's layers."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.linear import finding
from kernel_routes.layers.linear.finding import LayerClasses, LinearLayer
from kernel_routes.layers.linear.layer import apply, find, try_linear
from kernel_routes.layers.linear.ranks import EngineTransport, transport_of

Original = Callable[..., Tensor]
LINEAR_METHOD = "sglang.srt.layers.quantization.unquant:UnquantizedLinearMethod"
SCALED_EMBEDDING = "Gemma3TextScaledWordEmbedding"
_HEAD = "sglang.srt.layers.logits_processor:LogitsProcessor._compute_lm_head"
SEQUENCE_PARALLEL = "sequence parallelism reads its weight without calling the layer"
_FUSES_INPUT_PROJECTIONS = "sglang.srt.models.qwen4_exp"  # Qwen3.8-Flash-Next.


def _wants_fp32(processor: Any) -> bool:
    return bool(processor.use_fp32_lm_head or getattr(processor, "use_fp32_lm_head_output", False))


def _apply_with_addend(
    stock: Original, method: Any, layer: Any, x: Tensor, addend: Tensor, bias: Tensor | None = None
) -> Tensor:
    out = try_linear(layer, x, bias)
    return stock(method, layer, x, addend, bias) if out is None else out + addend


def _apply_into(
    stock: Original, method: Any, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None
) -> Tensor:
    out = try_linear(layer, x, bias)
    return stock(method, layer, x, output, bias) if out is None else output.copy_(out)


def _compute_lm_head(
    original: Original, processor: Any, hidden_states: Tensor, lm_head: Any, *args: Any, **kw: Any
) -> Tensor:
    """SGLang adds no bias to an unquantized head. One in a LoRA wrapper is not marked as ours."""
    layer = find(lm_head)
    fp32 = _wants_fp32(processor)
    out = None
    if layer is not None and layer.takes_every_call:
        # Some models keep their last norm in FP32. The kernels take 16-bit operands only.
        out = layer.whole_output(hidden_states.to(lm_head.weight.dtype), None, fp32=fp32)
    elif layer is not None and not fp32:
        out = layer.whole_output(hidden_states, None)
    return original(processor, hidden_states, lm_head, *args, **kw) if out is None else out


_WITH_ADDEND = ("layer", "x", "addend", "bias")
HOOKS = (
    Hook(f"{LINEAR_METHOD}.apply", apply, ("layer", "x", "bias")),
    Hook(f"{LINEAR_METHOD}.apply_with_addend", _apply_with_addend, _WITH_ADDEND, optional=True),
    Hook(f"{LINEAR_METHOD}.apply_into", _apply_into, ("layer", "x", "output", "bias")),
    Hook(_HEAD, _compute_lm_head, ("hidden_states", "lm_head")),
)


def tp_transport(loaded: LoadedModel) -> EngineTransport:
    from sglang.srt.runtime_context import get_parallel

    group = get_parallel().tp_group

    def exchange(out: Tensor, x: Tensor) -> None:
        group._all_to_all_single(out.flatten(), x.flatten())

    has_exchange = hasattr(group, "_all_to_all_single")
    return transport_of(group, loaded.device, exchange if has_exchange else None)


def wants_fp32_logits(loaded: LoadedModel) -> bool:
    from sglang.srt.layers.logits_processor import LogitsProcessor

    return any(_wants_fp32(m) for m in loaded.model.modules() if isinstance(m, LogitsProcessor))


def _plain_heads(loaded: LoadedModel) -> Iterator[LinearLayer]:
    """Gemma's tied head is torch's own embedding, which the logits processor multiplies."""
    heads = {getattr(module, "lm_head", None) for module in loaded.model.modules()}
    for name, module in loaded.model.named_modules():
        if module in heads and isinstance(module, nn.Embedding):
            reader = finding.SHARED_WITH_A_DRAFT if loaded.has_draft_model else None
            kind = type(module).__name__
            if kind != SCALED_EMBEDDING:
                reader = f"{kind} has a forward of its own"
            yield LinearLayer(name, module, None, wants_fp32_logits(loaded), reader, (module,))


def _is_sequence_parallel(module: Any) -> bool:
    """Prefill then runs the GEMM and its collective as one op."""
    from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear

    feature = sys.modules.get("sglang.srt.layers.layernorm_sp")  # Older releases lack it.
    if feature is None or not feature.layernorm_sp_enabled():
        return False
    if not isinstance(module, ColumnParallelLinear | RowParallelLinear):
        return False
    is_sharded = module.tp_group is not None and module.tp_group.world_size > 1
    return bool(is_sharded and feature.sp_fused_matmul_eligible(module))


def _fused_input_projections(loaded: LoadedModel) -> set[nn.Module]:
    """After loading, SGLang fuses a gated delta net's two input projections for decode."""
    modules: list[Any] = list(loaded.model.modules())
    has_family = any(type(module).__module__ == _FUSES_INPUT_PROJECTIONS for module in modules)
    found: set[nn.Module] = set()
    for block in modules:
        if not hasattr(block, "finalize_fused_in_proj"):
            continue
        is_prevented = "finalize_fused_in_proj" in vars(block)  # By deterministic-linear.
        will_fuse = has_family and loaded.device.type == "cuda" and not is_prevented
        if will_fuse or block._fused_in_proj_weight is not None:
            found |= {block.in_proj_qkvz, block.in_proj_ba}
    return found


def find_layers(loaded: LoadedModel) -> Iterator[LinearLayer]:
    from sglang.srt.layers import vocab_parallel_embedding as embedding
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.quantization import unquant

    classes = LayerClasses(
        LinearBase,
        embedding.VocabParallelEmbedding,
        embedding.ParallelLMHead,
        (unquant.UnquantizedLinearMethod, unquant.UnquantizedEmbeddingMethod),
    )
    fused = _fused_input_projections(loaded)
    for layer in finding.find_layers(loaded, classes, fp32_logits=wants_fp32_logits(loaded)):
        if not layer.unsupported_reason and layer.module in fused:
            yield replace(layer, unsupported_reason=finding.BYPASSED)
        elif not layer.unsupported_reason and _is_sequence_parallel(layer.module):
            yield replace(layer, unsupported_reason=SEQUENCE_PARALLEL)
        else:
            yield layer
    yield from _plain_heads(loaded)
