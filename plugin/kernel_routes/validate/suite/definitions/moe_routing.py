"""Softmax routing of tokens to experts, best expert first."""

import torch

from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.family import (
    BOOL,
    INT,
    Family,
    Solution,
    Workloads,
    bf16,
    fp32,
    int32,
    third_party,
)
from kernel_routes.validate.suite.references import selection as references
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import selection
from kernel_routes.validate.trace.writer import Random


def _workloads(on_gpu: bool) -> Workloads:
    experts, k, hidden = (512, 10, 2560) if on_gpu else (16, 3, 8)
    batches = (8, 1024) if on_gpu else (5,)
    for tokens in batches:
        # Logits come from a BF16 GEMM. Finer ones could differ, and yet tie after the softmax.
        logits = values.normal(tokens, experts).bfloat16().float()
        yield str(tokens), (Random((tokens, hidden)), logits, k, True)
    edges = values.normal(4, experts)
    edges[0] = 0
    edges[1] = edges[1].round() + 0.0
    edges[2] = 300 + torch.arange(experts) / 8
    yield "tied-large-unnormalized", (Random((4, hidden)), edges, k, False)


ROUTING = Family(
    "moe_routing",
    "moe",
    "The topk experts by softmax, in descending order. The engines pass hidden_states unread.",
    inputs={
        "hidden_states": bf16("tokens hidden"),
        "gating_output": fp32("tokens experts"),
        "topk": INT,
        "renormalize": BOOL,
    },
    outputs={"weights": fp32("tokens k"), "ids": int32("tokens k")},
    output_axes=lambda inputs: {"k": inputs["topk"]},
    reference=references.moe_routing,
    policy={
        "outputs": {"weights": {"rtol": 1e-4}, "ids": {"ties": "any", "scores": "gating_output"}},
        "diagnostic": {"outputs": {"ids": {"ties": "reference"}}},
    },
    solutions=(
        Solution("deterministic", selection.deterministic_routing),
        Solution("torch", selection.torch_routing),
        third_party("sglang_triton", selection.sglang_routing, "sglang"),
        third_party("vllm", selection.vllm_routing, "vllm"),
    ),
    workloads=_workloads,
    sites=(
        Site("vllm.model_executor.layers.fused_moe.router.fused_topk_router:fused_topk"),
        Site("sglang.srt.layers.moe.topk:fused_topk"),
    ),
)
FAMILIES = (ROUTING,)
