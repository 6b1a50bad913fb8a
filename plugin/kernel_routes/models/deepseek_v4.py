"""DeepSeek V4."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "DeepSeek V4",
    model_types=("deepseek_v4",),
    weight_reads=WeightReads(always=("wo_a", "fused_wkv_wgate", "wkv_gate")),
    bare_router=("sglang",),
    expert_format="fp4",
    has_own_routes=True,
)
