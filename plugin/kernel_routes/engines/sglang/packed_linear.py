"""packed-linear in SGLang."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernel_routes.engines import packed_layer
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.linear_layers import LayerClasses, find_layers
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.packed_linear import PackedLinear

Original = Callable[..., Tensor]


def _apply_with_addend(
    original: Original,
    method: Any,
    layer: Any,
    x: Tensor,
    addend: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    out = packed_layer.try_linear(layer, x, bias)
    return original(method, layer, x, addend, bias) if out is None else out.add_(addend)


def _apply_into(
    original: Original,
    method: Any,
    layer: Any,
    x: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    out = packed_layer.try_linear(layer, x, bias)
    return original(method, layer, x, output, bias) if out is None else output.copy_(out)


def _wants_fp32(processor: Any) -> bool:
    return bool(processor.use_fp32_lm_head or processor.use_fp32_lm_head_output)


def _compute_lm_head(
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    # SGLang adds no bias to an unquantized head. A head inside a LoRA wrapper is not marked.
    out = None if _wants_fp32(processor) else packed_layer.try_linear(lm_head, hidden_states, None)
    return original(processor, hidden_states, lm_head, *args, **kwargs) if out is None else out


_LINEAR = "sglang.srt.layers.quantization.unquant:UnquantizedLinearMethod"
HOOKS = (
    Hook(f"{_LINEAR}.apply", packed_layer.apply, ("layer", "x", "bias")),
    Hook(f"{_LINEAR}.apply_with_addend", _apply_with_addend, ("layer", "x", "addend", "bias")),
    Hook(f"{_LINEAR}.apply_into", _apply_into, ("layer", "x", "output", "bias")),
    Hook(
        "sglang.srt.layers.logits_processor:LogitsProcessor._compute_lm_head",
        _compute_lm_head,
        ("hidden_states", "lm_head"),
    ),
)


def adopt(route: str, loaded: LoadedModel) -> PackedLinear:
    from sglang.srt.layers import vocab_parallel_embedding as embedding
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.layers.quantization import unquant

    classes = LayerClasses(
        LinearBase,
        embedding.VocabParallelEmbedding,
        embedding.ParallelLMHead,
        (unquant.UnquantizedLinearMethod, unquant.UnquantizedEmbeddingMethod),
    )
    processors = [m for m in loaded.model.modules() if isinstance(m, LogitsProcessor)]
    fp32_logits = any(map(_wants_fp32, processors))
    return PackedLinear(loaded, find_layers(loaded, classes, fp32_logits=fp32_logits))
