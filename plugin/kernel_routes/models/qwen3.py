"""Qwen3."""

from kernel_routes.models.common.spec import Decoder, Family

FAMILY = Family(
    "Qwen3",
    model_types=("qwen3",),
    fusable_mlps=("Qwen3MLP",),
    fusable_attention=("qwen3.Qwen3Attention",),
    on_policy=Decoder(
        class_prefix="Qwen3",
        qkv_bias="attention_bias",
        o_proj_bias="attention_bias",
        has_qk_norms=True,
        sliding_window_switch="use_sliding_window",
        ignored_bias_settings={"vllm": "attention_bias"},
    ),
)
