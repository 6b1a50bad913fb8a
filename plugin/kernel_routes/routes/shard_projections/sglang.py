"""shard-projections in SGLang."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.session import is_chosen
from kernel_routes.routes.shard_projections.model import Sharder, ShardProjections, find

_LATENT_PARTS = ("q_a_proj", "kv_a_proj_with_mqa")
_LATENT = re.compile(rf"(.*)\.({'|'.join(_LATENT_PARTS)})\.weight")


def _unsupported_reason(has_dwdp: bool) -> str | None:
    from sglang.srt.runtime_context import get_lora, get_parallel

    parallel = get_parallel()
    if parallel.attn_tp_size != parallel.tp_size or parallel.enable_attn_tp_input_scattered:
        return "each rank has tokens of its own"
    if parallel.enable_layernorm_sp:
        return "sequence parallelism gives each rank tokens of its own"
    if get_lora().enable_lora:
        return "LoRA adapters expect the whole weight"
    return "dense DWDP holds the weights in a layout of its own" if has_dwdp else None


def _build_layer(
    original: Callable[..., None], layer: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    from sglang.kernels.ops.gemm.tiny_gemm import tiny_router_gemm_max_tokens
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
    from sglang.srt.runtime_context import get_parallel

    original(layer, config, *args, **kwargs)
    if not is_chosen("shard-projections"):
        return
    unsupported_reason = _unsupported_reason(has_dwdp=kwargs.get("dense_dwdp") is not None)
    sharder = Sharder(get_parallel().tp_group, UnquantizedLinearMethod, unsupported_reason)
    attention = layer.self_attn
    if latent := getattr(attention, "fused_qkv_a_proj_with_mqa", None):
        parts = [config.q_lora_rank, config.kv_lora_rank + config.qk_rope_head_dim]
        if sharder.shard(latent, parts):
            attention._use_min_latency_fused_a_gemm = False  # It multiplies the weight itself.
    own_tokens = "each rank has tokens of its own" if layer._sp_moe else None
    if layer._is_moe_layer and sharder.shard_moe(layer.mlp, own_tokens):
        layer.mlp._merge_front_weights = lambda: None  # The merged kernels need whole weights.
        weight = layer.mlp.gate.weight
        layer.mlp.gate.tiny_router_gemm_max_tokens = tiny_router_gemm_max_tokens(
            num_experts=len(weight), hidden_size=weight.shape[1], weight_dtype=weight.dtype
        )


def _load_weights(original: Callable[..., Any], model: Any, weights: Iterable[Any]) -> Any:
    """SGLang writes the latent's two parts itself, past the weight's loader."""
    modules = dict(model.named_modules())

    def other_weights() -> Iterator[Any]:
        for item in weights:
            match = _LATENT.fullmatch(item[0])
            module = modules.get(f"{match[1]}.fused_qkv_a_proj_with_mqa") if match else None
            shard = find(module) if module else None
            if match and module and shard:
                shard.load(module.weight, item[1], _LATENT_PARTS.index(match[2]))
            else:
                yield item

    return original(model, other_weights())


_MODULE = "sglang.srt.models.kimi_k3"
# All are named, since releases that lack the last two also build the layer otherwise.
_LAYER_PARAMETERS = (
    "config",
    "layer_idx",
    "quant_config",
    "prefix",
    "alt_streams",
    "attn_bank",
    "dense_dwdp",
)
HOOKS = (
    Hook(f"{_MODULE}:KimiK3DecoderLayer.__init__", _build_layer, _LAYER_PARAMETERS),
    Hook(f"{_MODULE}:KimiK3LinearForCausalLM.load_weights", _load_weights, ("weights",)),
)


def attach(route: str, loaded: LoadedModel) -> ShardProjections:
    return ShardProjections(loaded)
