"""Qwen3-MoE."""

from kernel_routes.models.common.spec import Decoder, ExpertBlock, Family

FAMILY = Family(
    "Qwen3-MoE",
    model_types=("qwen3_moe",),
    fusable_mlps=("Qwen3MoeMLP",),
    fusable_attention=("qwen3_moe.Qwen3MoeAttention",),
    on_policy=Decoder(
        class_prefix="Qwen3Moe",
        qkv_bias="attention_bias",
        o_proj_bias="attention_bias",
        has_qk_norms=True,
        experts=ExpertBlock.QWEN3,
        sliding_window_switch="use_sliding_window",
        fixed_ties={"sglang": False},
        ignored_bias_settings={"vllm": "attention_bias"},
        experts_in_every_layer=("sglang",),
    ),
)
