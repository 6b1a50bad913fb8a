"""Muse Spark."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "Muse Spark", weight_reads=WeightReads(sometimes=("pre_expert_proj", "post_expert_proj"))
)
