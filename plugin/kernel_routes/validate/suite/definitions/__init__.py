"""Each definition's arguments, policy, workloads, solutions and call sites."""

from kernel_routes.validate.suite.definitions import (
    attention,
    aux_projections,
    experts,
    gated_residual,
    gdn,
    linear,
    moe_routing,
    movement,
    norm_activation,
    paged_decode,
    sparse_attention,
    topk,
)
from kernel_routes.validate.suite.family import Family

FAMILIES: tuple[Family, ...] = (
    *linear.FAMILIES,
    *experts.FAMILIES,
    *paged_decode.FAMILIES,
    *norm_activation.FAMILIES,
    *aux_projections.FAMILIES,
    *gated_residual.FAMILIES,
    *topk.FAMILIES,
    *movement.FAMILIES,
    *gdn.FAMILIES,
    *sparse_attention.FAMILIES,
    *attention.FAMILIES,
    *moe_routing.FAMILIES,
)
