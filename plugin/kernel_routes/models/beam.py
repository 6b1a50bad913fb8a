"""Beam."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "Beam", weight_reads=WeightReads(if_block_flag=(("low_latency_projection", "qkv_gate_proj"),))
)
