"""Qwen3.5, dense or with experts."""

from kernel_routes.models.common.spec import Family

FAMILY = Family(
    "Qwen3.5",
    model_types=("qwen3_5_text", "qwen3_5_moe_text"),
    qk_norms_in_rope=("vllm", "sglang"),
)
