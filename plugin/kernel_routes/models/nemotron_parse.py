"""Nemotron Parse."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "Nemotron Parse", weight_reads=WeightReads(never_by_classes=("NemotronParseEmbedding",))
)
