"""Qwen3.5 with experts."""

from dataclasses import replace

from kernel_routes.models import qwen3_5, qwen3_next
from kernel_routes.models.common.spec import ExpertBlock, Family

FAMILY = Family(
    "Qwen3.5-MoE",
    model_types=("qwen3_5_moe_text",),
    wrapper_types=("qwen3_5_moe",),
    shared_expert_blocks=qwen3_next.FAMILY.shared_expert_blocks,
    on_policy=replace(qwen3_5.DECODER, class_prefix="Qwen3_5Moe", experts=ExpertBlock.QWEN3_5),
    qk_norms_in_rope=("vllm", "sglang"),
)
