"""Which models have the same computation on the server and in the trainer."""

from typing import Any

from kernel_routes.layers.attention import rotary

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3-MoE"}
# What only the engines read from a config, and its value in a model that Transformers runs alike.
_ENGINES_OWN = {
    "is_causal": True,
    "dual_chunk_attention_config": None,
    "shared_expert_intermediate_size": 0,
    "logit_scale": 1,
    "final_logit_softcapping": None,
    "rope_is_neox_style": True,
}


def unsupported_reason(config: Any) -> str | None:
    """Why a model of this Transformers config cannot be matched, if it cannot."""
    if (kind := str(getattr(config, "model_type", None))) not in FAMILIES:
        return f"its type is {kind}, and the matched ones are {', '.join(FAMILIES.values())}"
    if getattr(config, "quantization_config", None):
        return "it is quantized"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}, not silu"
    if getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True):
        return "its attention has a sliding window"
    for name, usual in _ENGINES_OWN.items():
        if getattr(config, name, usual) not in (usual, None):
            return f"its config sets {name}, which only the engines read"
    return rotary.unsupported_reason(config)
