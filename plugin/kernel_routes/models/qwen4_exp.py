"""Qwen3.8-Flash-Next, whose gated residual reads its weights itself."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "Qwen3.8-Flash-Next",
    model_types=("qwen4_exp_text",),
    weight_reads=WeightReads(
        always=(
            "input_mix_weight_down",
            "input_mix_weight_down_block_inject",
            "input_mix_weight_up",
        )
    ),
    qk_norms_in_rope=("vllm", "sglang"),
    has_own_routes=True,
)
