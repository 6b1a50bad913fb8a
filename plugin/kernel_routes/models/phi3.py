"""Phi-3."""

from kernel_routes.models.common.spec import Family

FAMILY = Family("Phi-3", model_types=("phi3",), bare_activation=("vllm",))
