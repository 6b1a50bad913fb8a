"""Where both linear routes meet vLLM's layers."""

from collections.abc import Iterator

import torch

from kernel_routes.engines import linear_layers
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.linear_layers import LayerClasses, LinearLayer, TryLinear
from kernel_routes.engines.loaded_model import LoadedModel

LAYERS = "vllm.model_executor.layers"


def method_hooks(try_linear: TryLinear) -> tuple[Hook, ...]:
    """The classes are patched, not subclassed: some models look for exactly these types."""
    apply = linear_layers.apply_through(try_linear)
    return tuple(
        Hook(f"{LAYERS}.{method}.apply", apply, ("layer", "x", "bias"))
        for method in (
            "linear:UnquantizedLinearMethod",
            "vocab_parallel_embedding:UnquantizedEmbeddingMethod",
        )
    )


def find_layers(loaded: LoadedModel) -> Iterator[LinearLayer]:
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers import vocab_parallel_embedding as embedding

    classes = LayerClasses(
        linear.LinearBase,
        embedding.VocabParallelEmbedding,
        embedding.ParallelLMHead,
        (linear.UnquantizedLinearMethod, embedding.UnquantizedEmbeddingMethod),
    )
    fp32_logits = get_current_vllm_config().model_config.head_dtype == torch.float32
    return linear_layers.find_layers(loaded, classes, fp32_logits=fp32_logits)
