"""DeepSeek V2, and the families that the engines build from its classes."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "DeepSeek V2",
    model_types=("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"),
    weight_reads=WeightReads(
        always=("kv_b_proj", "fused_qkv_a_proj_with_mqa"),
        if_layer_flag=("_use_min_latency_gemm",),
        never_by_classes=("DeepSeekV2FusedQkvAProjLinear",),  # Unless that flag is set.
    ),
    bare_router=("sglang",),
)
