"""Where the engines hold a family otherwise than its Transformers model suggests."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """A tuple names the engines in which that holds."""

    fp32_router: bool = False
    bare_router: tuple[str, ...] = ()  # Its weight is in no linear layer.
    bare_activation: tuple[str, ...] = ()  # The MLP runs Transformers' own.
    own_qk_norms: bool = False  # They span all ranks' heads, in a class of their own.
    qk_norms_in_rope: tuple[str, ...] = ()  # One kernel does both. In vLLM, only on a GPU.
    unsharded_tied_head: tuple[str, ...] = ()  # It is a plain nn.Embedding.
    expert_activation: str | None = None  # Where the config names another.
    weights_expert_input: bool = False  # The router's weights scale the input, not the output.
    expert_format: str | None = None  # In an FP8 checkpoint whose config has no expert_dtype.
    has_own_routes: bool = False  # Model-specific ones, which have no plan.


_DEEPSEEK = Family(bare_router=("sglang",))
_QWEN3_5 = Family(qk_norms_in_rope=("vllm", "sglang"))
# By the language model's model_type. Most families need no row.
_FAMILIES = {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "deepseek_v4": Family(bare_router=("sglang",), expert_format="fp4", has_own_routes=True),
    "gemma3_text": Family(unsharded_tied_head=("sglang",)),
    "glm4_moe": Family(fp32_router=True),
    "glm_moe_dsa": _DEEPSEEK,
    "gpt_oss": Family(expert_activation="swigluoai"),
    "llama4_text": Family(weights_expert_input=True),
    "minimax_m2": Family(fp32_router=True, own_qk_norms=True),
    "phi3": Family(bare_activation=("vllm",)),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": Family(qk_norms_in_rope=("vllm",)),
    "qwen4_exp_text": replace(_QWEN3_5, has_own_routes=True),
}


def find(model_type: str) -> Family:
    return _FAMILIES.get(model_type, Family())
