"""Where both linear routes meet SGLang's layers."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from kernel_routes.engines import linear_layers
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.linear_layers import LayerClasses, LinearLayer, TryLinear
from kernel_routes.engines.loaded_model import LoadedModel

Original = Callable[..., Tensor]
LINEAR_METHOD = "sglang.srt.layers.quantization.unquant:UnquantizedLinearMethod"
_HEAD = "sglang.srt.layers.logits_processor:LogitsProcessor._compute_lm_head"


def _wants_fp32(processor: Any) -> bool:
    return bool(processor.use_fp32_lm_head or getattr(processor, "use_fp32_lm_head_output", False))


def method_hooks(
    try_linear: TryLinear, try_head: Callable[[Any, Tensor, bool], Tensor | None]
) -> tuple[Hook, ...]:
    """try_head(lm_head, x, fp32) takes no bias: SGLang adds none to an unquantized head."""

    def apply_with_addend(
        original: Original,
        method: Any,
        layer: Any,
        x: Tensor,
        addend: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        out = try_linear(layer, x, bias)
        return original(method, layer, x, addend, bias) if out is None else out.add_(addend)

    def apply_into(
        original: Original,
        method: Any,
        layer: Any,
        x: Tensor,
        output: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        out = try_linear(layer, x, bias)
        return original(method, layer, x, output, bias) if out is None else output.copy_(out)

    def compute_lm_head(
        original: Original,
        processor: Any,
        hidden_states: Tensor,
        lm_head: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        # A head inside a LoRA wrapper is not marked as ours.
        out = try_head(lm_head, hidden_states, _wants_fp32(processor))
        return original(processor, hidden_states, lm_head, *args, **kwargs) if out is None else out

    return (
        Hook(
            f"{LINEAR_METHOD}.apply",
            linear_layers.apply_through(try_linear),
            ("layer", "x", "bias"),
        ),
        Hook(
            f"{LINEAR_METHOD}.apply_with_addend",
            apply_with_addend,
            ("layer", "x", "addend", "bias"),
            optional=True,
        ),
        Hook(f"{LINEAR_METHOD}.apply_into", apply_into, ("layer", "x", "output", "bias")),
        Hook(_HEAD, compute_lm_head, ("hidden_states", "lm_head")),
    )


def find_layers(loaded: LoadedModel) -> Iterator[LinearLayer]:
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
    return linear_layers.find_layers(loaded, classes, fp32_logits=any(map(_wants_fp32, processors)))
