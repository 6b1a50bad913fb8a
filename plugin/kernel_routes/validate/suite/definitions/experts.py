"""A mixture of gated experts, from the router's choice to the weighted sum."""

from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.family import (
    Family,
    Solution,
    Workloads,
    bf16,
    fp32,
    int32,
)
from kernel_routes.validate.suite.references import products
from kernel_routes.validate.suite.solutions import experts
from kernel_routes.validate.trace.writer import Random


def _workloads(on_gpu: bool) -> Workloads:
    # Qwen3-30B-A3B's experts, and a quarter as many.
    count, top_k, hidden, inner = (32, 8, 2048, 768) if on_gpu else (5, 2, 64, 32)
    w13 = Random((count, 2 * inner, hidden), hidden**-0.5)
    w2 = Random((count, hidden, inner), inner**-0.5)
    batches = (1, 32, 1024) if on_gpu else (1, 9)
    for tokens in batches:
        scores, ids = values.normal(tokens, count).topk(top_k)
        yield str(tokens), (Random((tokens, hidden)), w13, w2, scores.softmax(-1), ids.int())
    scores, ids = values.normal(40, top_k + 1).topk(top_k)
    ids[-3:] = -1
    yield "crowded-padded", (Random((40, hidden)), w13, w2, scores.softmax(-1), ids.int())


EXPERTS = Family(
    "fused_experts",
    "moe",
    "The weighted sum of each token's SiLU-gated experts. An id of -1 adds nothing.",
    inputs={
        "x": bf16("tokens H"),
        "w13": bf16("E gate_and_up H"),
        "w2": bf16("E H I"),
        "topk_weights": fp32("tokens k"),
        "topk_ids": int32("tokens k"),
    },
    outputs={"out": bf16("tokens H")},
    reference=products.experts,
    policy={"outputs": {"out": {"rtol": 2**-7, "rms_tol": 0.04}}},  # Each expert's part is rounded.
    solutions=(
        Solution("packed", experts.packed, prepares=True),
        Solution("plain", experts.plain),
        Solution("deterministic", experts.deterministic),
        Solution("vllm_triton", experts.vllm_triton, ("sm_80+",), ("vllm",), prepares=True),
    ),
    workloads=_workloads,
)
FAMILIES = (EXPERTS,)
