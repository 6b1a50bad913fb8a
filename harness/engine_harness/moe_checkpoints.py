"""Tiny mixtures of experts, which Transformers writes and also scores."""

from pathlib import Path
from typing import Any

import torch

from engine_harness.agreement import Run
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "num_experts_per_tok": 2,
}
_WITH_SHARED_EXPERT = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}
_YARN = {"rope_type": "yarn", "rope_theta": 10000, "factor": 4.0, "mscale": 1.0}
_YARN |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 1024}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 8, "num_key_value_heads": 4},  # vLLM runs it by Transformers' code.
    "granitemoe": {"num_local_experts": 8, "attention_multiplier": 0.125},
    "glm4_moe": _WITH_SHARED_EXPERT | {"head_dim": 64},
    "deepseek_v3": _WITH_SHARED_EXPERT
    | {"n_group": 2, "num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"rope_parameters": _YARN, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
    | {"scoring_func": "sigmoid"},
    # Without its linear attention, which has no kernels for the CPU.
    "qwen3_5_moe_text": {"num_experts": 8, "moe_intermediate_size": 128, "head_dim": 256}
    | {"shared_expert_intermediate_size": 128, "layer_types": ["full_attention"] * 2}
    | {"full_attention_interval": 1},
}


def write(folder: Path, family: str, seed: int, **changes: Any) -> str:
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    # Drawn in BF16, how many weights are exactly zero would depend on the release of torch.
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def score(folder: str, prompts: list[list[int]], run: Run) -> Run:
    """In FP32, the log-probabilities of the tokens that `run` lists, along its own path."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    scored = []
    for prompt, steps in zip(prompts, run, strict=True):
        ids = torch.tensor([prompt + [next(iter(step)) for step in steps]])
        with torch.no_grad():
            rows = model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        scored.append([{t: float(row[t]) for t in s} for row, s in zip(rows, steps, strict=True)])
    return scored
