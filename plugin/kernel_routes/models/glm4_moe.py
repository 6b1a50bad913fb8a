"""GLM-4 MoE."""

from kernel_routes.models.common.spec import Decoder, ExpertBlock, Family

FAMILY = Family(
    "GLM-4 MoE",
    model_types=("glm4_moe",),
    shared_expert_blocks=("Glm4MoE", "Glm4MoeSparseMoeBlock"),
    replicable_mlp="glm4_moe:Glm4MoeMLP",
    on_policy=Decoder(
        class_prefix="Glm4Moe",
        qkv_bias="attention_bias",
        has_qk_norms="use_qk_norm",
        rotary_share=0.5,
        experts=ExpertBlock.GLM4,
    ),
    fp32_router=True,
)
