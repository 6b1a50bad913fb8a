"""Qwen2."""

from kernel_routes.models.common.spec import Decoder, Family

FAMILY = Family(
    "Qwen2",
    model_types=("qwen2",),
    fusable_mlps=("Qwen2MLP",),
    fusable_attention=("qwen2.Qwen2Attention", "qwen2_moe.Qwen2MoeAttention"),
    on_policy=Decoder(
        class_prefix="Qwen2",
        qkv_bias=True,
        sliding_window_switch="use_sliding_window",
    ),
)
