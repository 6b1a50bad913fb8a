"""EmbeddingGemma 2."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "EmbeddingGemma 2",
    weight_reads=WeightReads(never_by_classes=("EmbeddingGemma2VocabParallelEmbedding",)),
)
