"""packed-linear in vLLM."""

import dataclasses

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from kernel_routes.engines import packed_layer
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.linear_layers import LayerClasses, LinearLayer, find_layers
from kernel_routes.engines.packed_linear import PackedLinear
from kernel_routes.engines.session import LoadedModel

_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
_CLASSES = LayerClasses(LinearBase, VocabParallelEmbedding, ParallelLMHead, _METHODS)

# The classes are patched, not subclassed: some models look for exactly these types.
HOOKS = tuple(
    Hook(f"{method.__module__}:{method.__name__}.apply", packed_layer.apply, ("layer", "x", "bias"))
    for method in _METHODS
)


def _check_head(layer: LinearLayer) -> LinearLayer:
    if layer.is_head and get_current_vllm_config().model_config.head_dtype == torch.float32:
        return dataclasses.replace(layer, obstacle="head_dtype asks for FP32 logits")
    return layer


def adopt(loaded: LoadedModel) -> PackedLinear:
    return PackedLinear(loaded, map(_check_head, find_layers(loaded, _CLASSES)))
