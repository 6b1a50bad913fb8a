"""The auxiliary projections of a DeepSeek V4 C4 layer."""

from dataclasses import replace

from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.definitions.linear import ROUNDED_IN_PARTS, ROUNDED_ONCE
from kernel_routes.validate.suite.family import (
    Family,
    Solution,
    Workloads,
    bf16,
    fp32,
)
from kernel_routes.validate.suite.references import products
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import aux_projections
from kernel_routes.validate.trace.writer import Random

_FP32_SUM = {"rtol": 1e-4, "rms_tol": 2e-4}


def _workloads(on_gpu: bool) -> Workloads:
    hidden, widths = (4096, (2048, 512, 64)) if on_gpu else (128, (48, 24, 5))
    compressor, indexer, heads = (Random((rows, hidden), 0.02) for rows in widths)
    for tokens in (1, 8):
        yield str(tokens), (Random((tokens, hidden)), compressor, indexer, heads)
    with_escapes = values.with_escapes(widths[2], hidden)
    yield "3-escapes", (Random((3, hidden)), compressor, indexer, with_escapes)


LOSSLESS = Family(
    "aux_projections",
    "gemm",
    "One activation times both compressors' weights, in FP32, and the indexer's head weights.",
    inputs={
        "x": bf16("tokens K"),
        "compressor": bf16("N_compressor K"),
        "indexer": bf16("N_indexer K"),
        "heads": bf16("N_heads K"),
    },
    outputs={
        "kv_score": fp32("tokens N_compressor"),
        "indexer_kv_score": fp32("tokens N_indexer"),
        "head_weights": bf16("tokens N_heads"),
    },
    reference=products.aux_projections,
    policy={
        "outputs": {
            "kv_score": _FP32_SUM,
            "indexer_kv_score": _FP32_SUM,
            "head_weights": ROUNDED_IN_PARTS,
        },
        "diagnostic": {"outputs": {"head_weights": ROUNDED_ONCE}},
    },
    solutions=(
        Solution("packed", aux_projections.packed, prepares=True),
        Solution("exact", aux_projections.exact),
        Solution("cublas_streams", aux_projections.cublas_streams, ("cuda",)),
    ),
    workloads=_workloads,
    sites=(
        Site(
            "vllm.models.deepseek_v4.attention:DeepseekV4Attention._run_parallel_input_projections",
            names={"x": "hidden_states"},
        ),
        Site("sglang.srt.layers.attention.dsv4.compressor:Compressor._compute_wkv_gate"),
    ),
)
# Apart, so that a lossy kernel is never preferred to the lossless ones.
APPROXIMATE = replace(
    LOSSLESS,
    name="aux_projections_fp13",
    description="The auxiliary projections, from weights that FP13 may have moved.",
    solutions=(Solution("fp13", aux_projections.fp13, prepares=True),),
)
FAMILIES = (LOSSLESS, APPROXIMATE)
