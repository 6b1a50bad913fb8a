"""K2 Horizon, which is xllm.py in SGLang."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "K2 Horizon", weight_reads=WeightReads(always=("v_router",), sometimes=("v_experts",))
)
