"""Mistral: Llama with no biases. A `sliding_window` in its config always applies."""

from kernel_routes.models.common.spec import Decoder, Family, Windows

FAMILY = Family(
    "Mistral",
    model_types=("mistral",),
    fusable_mlps=("MistralMLP",),
    fusable_attention=("mistral.MistralAttention", "mixtral.MixtralAttention"),
    on_policy=Decoder(
        class_prefix="Mistral",
        windows=Windows.EVERY_LAYER,
        drops_window=("sglang",),
        # The engines build it from their Llama classes, which read more than Transformers' Mistral.
        engine_only_settings={
            "attention_bias": False,
            "bias": False,
            "qkv_bias": False,
            "mlp_bias": False,
            "llama_4_scaling": None,
            "ada_rms_norm_t_cond": False,
        },
    ),
)
