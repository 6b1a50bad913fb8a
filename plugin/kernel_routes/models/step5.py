"""Step 5."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "Step 5",
    weight_reads=WeightReads(
        by_classes=("Step5FusedQKVIndexerLinear", "Step5SparseIndexerIndexTPLinear")
    ),
)
