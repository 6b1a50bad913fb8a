"""GLM-4 MoE."""

from kernel_routes.models.common.spec import Family

FAMILY = Family("GLM-4 MoE", model_types=("glm4_moe",), fp32_router=True)
