"""Llama."""

from kernel_routes.models.common.spec import Decoder, Family

FAMILY = Family(
    "Llama",
    model_types=("llama",),
    fusable_mlps=("LlamaMLP",),
    fusable_attention=("llama.LlamaAttention",),
    on_policy=Decoder(
        class_prefix="Llama",
        qkv_bias="attention_bias",
        o_proj_bias="attention_bias",
        mlp_bias="mlp_bias",
        sliding_window_switch="use_sliding_window",
        ignored_bias_settings={"sglang": "mlp_bias"},
    ),
)
