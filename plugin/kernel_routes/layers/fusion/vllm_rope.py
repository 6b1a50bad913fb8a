"""rope.py in vLLM, for its own blocks and for Transformers'. Importing this imports vLLM."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import direct_register_custom_op

from kernel_routes.layers.fusion import rope
from kernel_routes.layers.fusion.rope import Angles, Fusions, UnfusableError, output_of

_TRANSFORMERS = "transformers.models."
_PACKAGES = "vllm.model_executor.models.", _TRANSFORMERS
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # Others depend on the batch.
_LIBRARY = torch.library.Library("kernel_routes", "FRAGMENT")


def _rope_and_attend(qkv: Tensor, positions: Tensor, output: Tensor, layer_name: str) -> None:
    """Stands where vLLM's attention op would, so a piecewise graph is left no more often."""
    metadata, layer, kv_cache, _ = get_attention_context(layer_name)
    kv_heads = layer.num_kv_heads
    q, k, v = qkv.split_with_sizes((layer.num_heads, kv_heads, kv_heads), 1)
    layer.impl.forward(layer, q, k, v, kv_cache, metadata, output, positions=positions)


_call_eagerly = eager_break_during_capture(_rope_and_attend)
direct_register_custom_op(
    "rope_and_attend",
    _call_eagerly,
    mutates_args=["qkv", "output"],
    fake_impl=lambda *_: None,
    target_lib=_LIBRARY,
)


def _attend(block: Any, qkv: Tensor, positions: Tensor) -> Tensor:
    layer = block.attn
    qkv = qkv.view(-1, layer.num_heads + 2 * layer.num_kv_heads, layer.head_size)
    output = qkv.new_empty((qkv.shape[0], layer.num_heads, layer.head_size))
    if torch.compiler.is_compiling():
        torch.ops.kernel_routes.rope_and_attend(qkv, positions, output, layer.layer_name)
    else:
        _call_eagerly(qkv, positions, output, layer.layer_name)
    return output.view(-1, layer.num_heads * layer.head_size)


def _forward(block: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    qkv = output_of(block.qkv_proj(hidden_states))
    return output_of(block.o_proj(_attend(block, qkv, positions)))


def _forward_in_transformers(
    block: Any, hidden_states: Tensor, position_ids: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """All tokens are one row of a batch."""
    qkv = output_of(block.qkv_proj(hidden_states))
    attended = _attend(block, qkv, position_ids[0])
    return output_of(block.o_proj(attended[None])), None


def _transformers_angles(config: Any, model: nn.Module) -> Angles:
    """Transformers computes its angles in each step. The same module fills a table with them."""
    ropes = [module for module in model.modules() if hasattr(module, "inv_freq")]
    if len(ropes) != 1 or config.model_config.uses_mrope:
        raise UnfusableError("the model has more than one kind of RoPE")
    embedding: Any = ropes[0]
    if embedding.rope_type not in _FIXED_ROPE_TYPES:
        raise UnfusableError(f"its RoPE is of type {embedding.rope_type}")
    # A warm-up or a draft may run past the longest request.
    length = config.model_config.max_model_len + config.scheduler_config.max_num_batched_tokens
    device = config.device_config.device
    example = torch.empty(0, dtype=config.model_config.dtype, device=device)
    cosines, sines = embedding(example, torch.arange(length, device=device)[None])
    half = cosines.shape[2] // 2  # Each holds its angles twice.
    table = torch.cat((cosines[0, :, :half], sines[0, :, :half]), dim=1)
    return Angles({"cos_sin_cache": table}, interleaved=False)


def fuse(config: Any, model: nn.Module, modules: Mapping[str, Any]) -> Fusions:
    """`modules` are the attention layers by name, which the plugin's backend has taken over."""
    shared_angles = functools.cache(lambda: _transformers_angles(config, model))

    def describe(block: Any) -> tuple[Angles, Callable[..., Any]]:
        if block.attn.kv_sharing_target_layer_name is not None:
            raise UnfusableError("it reads another layer's cache")
        if getattr(block, "do_llama_4_scaling", False):
            raise UnfusableError("it scales its queries by their position")
        if type(block).__module__.startswith(_TRANSFORMERS):
            return shared_angles(), _forward_in_transformers
        return rope.engine_angles(block), _forward

    layers = {name: (module, module.impl.paged) for name, module in modules.items()}
    fusions = rope.fuse(model, layers, rope.Engine(_PACKAGES, describe))
    splitting_ops = config.compilation_config.splitting_ops or []
    if fusions.fused and "vllm::unified_attention_with_output" in splitting_ops:
        splitting_ops.append("kernel_routes::rope_and_attend")
    return fusions
