"""Where both linear routes meet vLLM's layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.linear import finding, layer
from kernel_routes.layers.linear.finding import LayerClasses, LinearLayer
from kernel_routes.layers.linear.ranks import EngineTransport, transport_of

LAYERS = "vllm.model_executor.layers"
METHODS = (
    f"{LAYERS}.linear:UnquantizedLinearMethod",
    f"{LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod",
)
# The classes are patched, not subclassed: some models look for exactly these types.
HOOKS = tuple(Hook(f"{method}.apply", layer.apply, ("layer", "x", "bias")) for method in METHODS)


def tp_transport(loaded: LoadedModel) -> EngineTransport:
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    nccl: Any = getattr(group.device_communicator, "pynccl_comm", None)

    def exchange(out: Tensor, x: Tensor) -> None:
        nccl.all_to_all_single(out, x, [1] * len(x), [1] * len(x))

    has_exchange = hasattr(nccl, "all_to_all_single") and not nccl.disabled
    return transport_of(group, loaded.device, exchange if has_exchange else None)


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
    return finding.find_layers(loaded, classes, fp32_logits=fp32_logits)
