"""The configs of the public models whose shapes are benchmarked."""

from typing import Any

from engine_harness import checkpoints

_SERVED = {"dtype": "bfloat16", "max_position_embeddings": 16384, "tie_word_embeddings": False}
_TIED = {"tie_word_embeddings": True}
_LONG = {"max_position_embeddings": 40960}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SIZES += ("num_key_value_heads", "head_dim", "vocab_size")


def _dense(architecture: str, model_type: str, *sizes: int) -> dict[str, Any]:
    family = {"architectures": [architecture], "model_type": model_type}
    return family | dict(zip(_SIZES, sizes, strict=True))


def _hybrid(architecture: str, model_type: str, *sizes: int) -> dict[str, Any]:
    """Qwen3.5's language model, in which three of four layers are gated delta nets."""
    rope = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    delta_net = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    delta_net |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    delta_net |= {"mamba_ssm_dtype": "float32"}
    return _dense(architecture, model_type, *sizes) | delta_net | {"rope_parameters": rope}


_OLMOE = _dense("OlmoeForCausalLM", "olmoe", 2048, 1024, 16, 16, 16, 128, 50304)
_OLMOE |= {"num_experts": 64, "num_experts_per_tok": 8, "max_position_embeddings": 4096}
_QWEN3_5 = _hybrid("Qwen3_5ForCausalLM", "qwen3_5_text", 4096, 12288, 32, 16, 4, 256, 248320)
_QWEN3_5_MOE = _hybrid(
    "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", 2048, 512, 40, 16, 2, 256, 248320
)
_QWEN3_5_MOE |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_QWEN3_5_MOE |= {"shared_expert_intermediate_size": 512}
_SHAPES = {
    "OLMoE-1B-7B": _OLMOE,
    "Qwen3.5-35B-A3B": _QWEN3_5_MOE,
    "Qwen3.5-9B": _QWEN3_5,
    "Qwen3-30B-A3B": checkpoints.QWEN3_30B_A3B,
    "Qwen3-14B": _dense("Qwen3ForCausalLM", "qwen3", 5120, 17408, 40, 40, 8, 128, 151936),
    "Qwen3-8B": checkpoints.QWEN3_8B | _LONG,
    "Qwen3-4B": checkpoints.QWEN3_4B | _LONG,
    "Llama-3.1-8B": _dense("LlamaForCausalLM", "llama", 4096, 14336, 32, 32, 8, 128, 128256),
    "Qwen2.5-1.5B": _dense("Qwen2ForCausalLM", "qwen2", 1536, 8960, 28, 12, 2, 128, 151936) | _TIED,
    "Qwen3-0.6B": _dense("Qwen3ForCausalLM", "qwen3", 1024, 3072, 28, 16, 8, 128, 151936) | _TIED,
    "Gemma-3-1B": _dense("Gemma3ForCausalLM", "gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144)
    | _TIED
    | {"sliding_window": 512},
}
SHAPES = {name: _SERVED | shape for name, shape in _SHAPES.items()}
