"""The configs of the public models whose shapes are benchmarked."""

from typing import Any

from engine_harness import checkpoints

_SERVED = {"dtype": "bfloat16", "max_position_embeddings": 16384, "tie_word_embeddings": False}
_TIED = {"tie_word_embeddings": True}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SIZES += ("num_key_value_heads", "head_dim", "vocab_size")


def _dense(architecture: str, model_type: str, *sizes: int) -> dict[str, Any]:
    family = {"architectures": [architecture], "model_type": model_type}
    return family | dict(zip(_SIZES, sizes, strict=True))


_SHAPES = {
    "Qwen3-30B-A3B": checkpoints.QWEN3_30B_A3B,
    "Qwen3-8B": checkpoints.QWEN3_8B,
    "Qwen3-4B": checkpoints.QWEN3_4B,
    "Llama-3.1-8B": _dense("LlamaForCausalLM", "llama", 4096, 14336, 32, 32, 8, 128, 128256),
    "Qwen2.5-1.5B": _dense("Qwen2ForCausalLM", "qwen2", 1536, 8960, 28, 12, 2, 128, 151936) | _TIED,
    "Qwen3-0.6B": _dense("Qwen3ForCausalLM", "qwen3", 1024, 3072, 28, 16, 8, 128, 151936) | _TIED,
    "Gemma-3-1B": _dense("Gemma3ForCausalLM", "gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144)
    | _TIED
    | {"sliding_window": 512},
}
SHAPES = {name: _SERVED | shape for name, shape in _SHAPES.items()}
