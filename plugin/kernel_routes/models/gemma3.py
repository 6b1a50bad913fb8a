"""Gemma 3. Gemma 3n and Nemotron Parse scale their embeddings in the same way."""

from kernel_routes.models.common.spec import Decoder, Family, WeightReads, Windows

FAMILY = Family(
    "Gemma 3",
    model_types=("gemma3_text",),
    fusable_mlps=("Gemma3MLP",),
    weight_reads=WeightReads(never_by_classes=("ScaledWordEmbedding",)),
    on_policy=Decoder(
        class_prefix="Gemma3",
        decoder_class="TextModel",
        qkv_bias="attention_bias",
        o_proj_bias="attention_bias",
        has_qk_norms=True,
        has_output_norms=True,
        zero_centered_norms=True,
        scales_embedding=True,
        score_scale_setting="query_pre_attn_scalar",
        activation_setting="hidden_activation",
        activation="gelu_pytorch_tanh",
        windows=Windows.BY_LAYER_TYPE,
        engine_only_settings={"use_bidirectional_attention": False},
        fixed_ties={"sglang": True},  # It builds an untied head, but neither loads nor calls it.
    ),
    unsharded_tied_head=("sglang",),
)
