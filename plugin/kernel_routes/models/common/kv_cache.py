"""Which models may have their KV cache in another format."""

# In both engines, these reach the cache only through the engine's attention layer. Some others
# write it from a fused kernel, or read it themselves.
MODEL_TYPES = frozenset(
    {
        *("llama", "mistral", "ministral3", "mixtral", "smollm3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"),
        *("qwen3_5_text", "qwen3_5_moe_text"),
        *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"),
        *("gemma", "gemma2", "gemma3_text"),
        *("glm4", "glm4_moe", "gpt_oss", "granite", "granitemoe"),
        *("olmo2", "olmo3", "olmoe", "phi3", "phimoe"),
        *("cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "exaone4", "internlm2"),
        *("minimax_m2", "seed_oss", "starcoder2"),
    }
)


def unsupported_reason(model_type: str) -> str | None:
    """`model_type` is the language model's."""
    if model_type in MODEL_TYPES:
        return None
    return f"{model_type} models are not known to leave their cache to the attention backend"
