"""Kimi-K3. Kimi Linear and others share its linear attention."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "Kimi-K3",
    weight_reads=WeightReads(
        always=("mlp_res_proj", "self_attention_res_proj", "output_attn_res_proj"),
        sometimes=("f_b_proj", "routed_expert_up_proj", "fused_qkv_a_g_proj", "in_proj_qkvgfab"),
    ),
)
