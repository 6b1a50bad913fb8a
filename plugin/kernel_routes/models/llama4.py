"""Llama 4."""

from kernel_routes.models.common.spec import Family

FAMILY = Family("Llama 4", model_types=("llama4_text",), weights_expert_input=True)
