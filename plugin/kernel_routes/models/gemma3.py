"""Gemma 3. Gemma 3n and Nemotron Parse scale their embeddings in the same way."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "Gemma 3",
    model_types=("gemma3_text",),
    fusable_mlps=("Gemma3MLP",),
    weight_reads=WeightReads(never_by_classes=("ScaledWordEmbedding",)),
    unsharded_tied_head=("sglang",),
)
