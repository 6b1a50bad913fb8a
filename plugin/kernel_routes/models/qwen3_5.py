"""Qwen3.5, dense."""

from dataclasses import replace

from kernel_routes.models import qwen3_next
from kernel_routes.models.common.spec import DeltaNet, Family

DECODER = replace(
    qwen3_next.DECODER,
    class_prefix="Qwen3_5",
    decoder_class="TextModel",
    rotary_class="TextRotaryEmbedding",
    delta_net=DeltaNet.SEPARATE,
    experts=None,
    experts_in_every_layer=(),
)
FAMILY = Family(
    "Qwen3.5",
    model_types=("qwen3_5_text",),
    wrapper_types=("qwen3_5",),
    on_policy=DECODER,
    qk_norms_in_rope=("vllm", "sglang"),
)
