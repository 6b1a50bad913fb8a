"""MiniMax-M2."""

from kernel_routes.models.common.spec import Family

FAMILY = Family("MiniMax-M2", model_types=("minimax_m2",), fp32_router=True, own_qk_norms=True)
