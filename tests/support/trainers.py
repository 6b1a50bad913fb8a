"""Tiny Transformers models of the families that can be patched."""

import torch

from transformers import AutoConfig, AutoModelForCausalLM

_SIZE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 300}
_SIZE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
_SHARED_EXPERT |= {"shared_expert_intermediate_size": 48}
FAMILIES = {
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    | {"hidden_size": 72, "query_pre_attn_scalar": 24},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    # With every expert chosen, no rounding can send a token elsewhere.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    | {"mlp_only_layers": [1], "norm_topk_prob": True},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    | {"first_k_dense_replace": 1, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT,
    "qwen3_next": _HYBRID | _SHARED_EXPERT | {"mlp_only_layers": [1]},
}


def tiny_model(family, device="cpu", **changes):
    torch.manual_seed(0)
    settings = _SIZE | {"head_dim": 16 if device == "cpu" else 128} | FAMILIES.get(family, {})
    if "linear_num_key_heads" in settings:
        settings["linear_key_head_dim"] = settings["linear_value_head_dim"] = settings["head_dim"]
    config = AutoConfig.for_model(family, **settings | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases start as constants.
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device)


def with_checkpointing(model):
    """SGLang pins a Transformers that has only the older name."""
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable()
    return model.train()


def with_lora(model, **settings):
    """With an adapter that changes the scores from the start."""
    import peft

    usual = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | {"lora_alpha": 2} | settings))


def token_ids(*shape, device="cpu"):
    return torch.randint(300, shape, generator=torch.Generator().manual_seed(1)).to(device)
