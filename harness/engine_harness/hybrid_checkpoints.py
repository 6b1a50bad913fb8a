"""Seeded checkpoints with gated delta nets or shared experts, which Transformers writes."""

from pathlib import Path
from typing import Any

import torch

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

Size = dict[str, Any]
_TINY = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 1024,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}


def layers(count: int, interval: int) -> Size:
    """SGLang reads the interval, and the others read the list."""
    period = ["linear_attention"] * (interval - 1) + ["full_attention"]
    layer_types = period * (count // interval)
    return {
        "num_hidden_layers": count,
        "layer_types": layer_types,
        "full_attention_interval": interval,
    }


_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_HYBRID = _TINY | layers(2, 2) | {"head_dim": 256, "num_attention_heads": 2}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "rope_parameters": _ROPE}
_QWEN3_5 = _HYBRID | {
    "rope_parameters": _ROPE | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 128}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 128}
_GLM = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_GLM |= {"first_k_dense_replace": 1, "use_qk_norm": True, "attention_bias": True}
TINY: dict[str, Size] = {
    "glm4_moe": _TINY | _EXPERTS | _GLM,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _QWEN_EXPERTS,
    "qwen3_next": _HYBRID | _QWEN_EXPERTS,
}
_WHOLE = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_attention_heads": 16}
_WHOLE |= {"vocab_size": 248320}
QWEN3_5_9B = _WHOLE | layers(32, 4) | {"hidden_size": 4096, "intermediate_size": 12288}
QWEN3_5_9B |= {"num_key_value_heads": 4}
QWEN3_5_35B_A3B = _WHOLE | layers(40, 4) | {"hidden_size": 2048, "num_experts": 256}
QWEN3_5_35B_A3B |= {"num_experts_per_tok": 8, "moe_intermediate_size": 512}
QWEN3_5_35B_A3B |= {"shared_expert_intermediate_size": 512}
_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}


def _build(family: str, size: Size, *, in_wrapper: bool) -> Any:
    if not in_wrapper:
        config = AutoConfig.for_model(family, **size)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    config = AutoConfig.for_model(
        family.removesuffix("_text"),
        text_config=size,
        vision_config=_TOWER | {"out_hidden_size": size["hidden_size"]},
        tie_word_embeddings=size["tie_word_embeddings"],
    )
    return AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]


def write(
    folder: Path, family: str, *, in_wrapper: bool = False, device: str = "cpu", **changes: Any
) -> str:
    torch.manual_seed(0)
    with torch.device(device):
        model = _build(family, TINY[family] | changes, in_wrapper=in_wrapper)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("A_log"):  # Slow to forget, and in FP32 as published.
            tensor.data = torch.linspace(-6, 0.3, len(tensor), device=device)
        elif name.endswith("conv1d.weight"):
            tensor.data.normal_(0, 0.5)
        elif tensor.ndim == 1:  # Norms and biases start as constants.
            tensor.data += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return str(folder)
