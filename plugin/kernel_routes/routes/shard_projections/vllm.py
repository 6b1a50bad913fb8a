"""shard-projections in vLLM."""

from collections.abc import Callable
from typing import Any

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.session import is_chosen
from kernel_routes.routes.shard_projections.model import Sharder, ShardProjections


def _unsupported_reason(config: Any) -> str | None:
    from vllm.models.kimi_k3.nvidia.model import specialized_decode_config

    if config.lora_config is not None:
        return "LoRA adapters expect the whole weight"
    if specialized_decode_config(config) is not None:
        return "the specialized decode backend reads the whole weight"
    return None


def _shard_latent(sharder: Sharder, attention: Any, config: Any) -> None:
    from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention

    parts = [config.q_lora_rank, config.kv_lora_rank + config.qk_rope_head_dim]
    if not isinstance(attention, MultiHeadLatentAttention):
        fused = getattr(attention, "fused_qkv_a_proj", None)
        sharder.shard(fused, parts, "a DSA layer fuses it with its indexer's weight")
    elif sharder.shard(attention.fused_qkv_a_g_proj or attention.fused_qkv_a_proj, parts):
        attention._gate_events = None  # That path multiplies slices of the weight itself.


def _build_layer(
    original: Callable[..., None], layer: Any, config: Any, vllm_config: Any, *args: Any, **kw: Any
) -> None:
    from vllm.distributed import get_tp_group
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    original(layer, config, vllm_config, *args, **kw)
    is_draft = layer.layer_idx >= config.num_hidden_layers
    if is_draft or not is_chosen("shard-projections"):
        return
    sharder = Sharder(get_tp_group(), UnquantizedLinearMethod, _unsupported_reason(vllm_config))
    if config.q_lora_rank is not None:
        _shard_latent(sharder, layer.self_attn, config)
    own_tokens = "each rank has tokens of its own" if layer.use_sequence_parallel else None
    if layer.is_moe_layer and sharder.shard_moe(layer.mlp, own_tokens):
        layer.mlp._down_proj_stream = None


_LAYER = "vllm.models.kimi_k3.nvidia.model:KimiDecoderLayer"
HOOKS = (Hook(f"{_LAYER}.__init__", _build_layer, ("config", "vllm_config")),)


def attach(route: str, loaded: LoadedModel) -> ShardProjections:
    return ShardProjections(loaded)
