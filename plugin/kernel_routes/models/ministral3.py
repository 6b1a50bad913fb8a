"""Ministral 3, which vLLM builds from its Mistral classes."""

from kernel_routes.models.common.spec import Family

FAMILY = Family("Ministral 3", model_types=("ministral3",), fusable_mlps=("MistralMLP",))
