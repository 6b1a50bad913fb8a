"""Qwen3-Next."""

from kernel_routes.models.common.spec import Decoder, DeltaNet, ExpertBlock, Family

DECODER = Decoder(
    class_prefix="Qwen3Next",
    qkv_bias="attention_bias",
    o_proj_bias="attention_bias",
    has_qk_norms=True,
    zero_centered_norms=True,
    rotary_share=0.25,
    gates_attention=True,
    delta_net=DeltaNet.INTERLEAVED,
    experts=ExpertBlock.QWEN3_NEXT,
    engine_only_settings={"attn_output_gate": True, "layer_scale": False},
    ignored_bias_settings={"vllm": "attention_bias", "sglang": "attention_bias"},
    experts_in_every_layer=("sglang",),
)
FAMILY = Family(
    "Qwen3-Next",
    model_types=("qwen3_next",),
    shared_expert_blocks=("Qwen3NextSparseMoeBlock", "Qwen2MoeSparseMoeBlock"),
    on_policy=DECODER,
    qk_norms_in_rope=("vllm",),
)
