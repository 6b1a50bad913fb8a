"""Qwen3-Next."""

from kernel_routes.models.common.spec import Family

FAMILY = Family("Qwen3-Next", model_types=("qwen3_next",), qk_norms_in_rope=("vllm",))
