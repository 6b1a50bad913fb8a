"""DiffusionGemma."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "DiffusionGemma", weight_reads=WeightReads(never_by_classes=("DiffusionGemmaTextEmbedding",))
)
