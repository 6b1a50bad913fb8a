"""Hunyuan V4 and V4 Flash."""

from kernel_routes.models.common.spec import Family, WeightReads

FAMILY = Family(
    "Hunyuan V4",
    weight_reads=WeightReads(
        always=("key_value_projection", "token_key_projection", "head_weight_projection"),
        if_block_flag=(("use_hpc_gated_mla", "linear_gate"),),
    ),
)
