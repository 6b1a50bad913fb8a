"""gpt-oss."""

from kernel_routes.models.common.spec import Family

FAMILY = Family("gpt-oss", model_types=("gpt_oss",), expert_activation="swigluoai")
