"""Attention over listed keys: QSA's grouped queries, and DeepSeek V4's latents."""

from dataclasses import replace

from torch import Tensor

from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.definitions.attention import POLICY
from kernel_routes.validate.suite.family import (
    FLOAT,
    INT,
    Family,
    Solution,
    Workloads,
    bf16,
    fp32,
    int32,
    third_party,
)
from kernel_routes.validate.suite.references import attention
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import sparse_gqa, sparse_mla
from kernel_routes.validate.trace.writer import Random

_SGLANG = "sglang.srt.layers.attention.qsa.sparse_attn:sparse_gqa_fwd_interface_triton"
_VLLM = Site(
    "vllm.models.qwen4_exp.nvidia.ops.qsa:qsa_sparse_paged_attention",
    names={"k": "k_cache", "v": "v_cache"},
)


def _operands(
    new: tuple[int, ...], totals: list[int], on_gpu: bool
) -> tuple[Random, Random, Tensor, float]:
    """Queries, keys or values, indices and the scale. Each request's last keys are its new ones."""
    heads, kv_heads, size, width = (16, 2, 256, 2051) if on_gpu else (4, 2, 16, 6)
    visible = (t for n, end in zip(new, totals, strict=True) for t in range(end - n + 1, end + 1))
    q, kv = Random((sum(new), heads, size)), Random((sum(totals), kv_heads, size))
    return q, kv, values.choices(visible, width), size**-0.5


def _fresh(on_gpu: bool) -> Workloads:
    # On a GPU both hold over 1024 tokens, for which the engines compile one kernel.
    for name, lengths, factor in (
        ("one-request", (2304,) if on_gpu else (12,), 1),
        ("ragged-rescaled", (1, 33, 1000) if on_gpu else (1, 9, 3), 0.7),
    ):
        q, kv, indices, scale = _operands(lengths, list(lengths), on_gpu)
        yield name, (q, kv, kv, max(lengths), indices, values.boundaries(lengths), factor * scale)


def _cached(on_gpu: bool) -> Workloads:
    for name, new, prefixes, factor in (
        ("long-prefix", (256,) if on_gpu else (3,), (8192,) if on_gpu else (20,), 1),
        ("ragged-rescaled", (1, 200, 55) if on_gpu else (1, 5, 2), (300, 0, 7), 0.7),
    ):
        totals = [sum(pair) for pair in zip(new, prefixes, strict=True)]
        q, kv, indices, scale = _operands(new, totals, on_gpu)
        starts = values.boundaries(new), values.boundaries(totals)
        yield name, (q, kv, kv, indices, *starts, values.integers(totals), factor * scale)


def _latents(on_gpu: bool) -> Workloads:
    tokens, heads, keys, width = (64, 64, 4096, 640) if on_gpu else (5, 2, 24, 8)
    q = Random((tokens, heads, 512))
    kv = Random((keys, 1, 512))
    sink = Random((heads,), 3)
    indices = values.choices([keys] * tokens, width)[:, None]
    yield "full", (q, kv, indices, 512**-0.5, sink, values.integers([width] * tokens))
    holed = indices.clone()
    holed[1::2, 0, 1::3] = -1
    holed[2, 0, 0] = keys
    lengths = values.integers(width * t // (tokens - 1) for t in range(tokens))
    yield "empty-short-holed", (q, kv, holed, 0.03, sink, lengths)


_QKV = {"q": bf16("tokens heads D"), "k": bf16("keys kv_heads D"), "v": bf16("keys kv_heads D")}
FRESH = Family(
    "sparse_gqa",
    "attention",
    "Each query attends to its listed keys, which count from its request's first. -1 pads a list.",
    inputs={
        **_QKV,
        "max_seqlen_k": INT,
        "indices": int32("tokens listed"),
        "cu_seqlens": int32("boundaries"),
        "scale": FLOAT,
    },
    outputs={"out": _QKV["q"]},
    reference=attention.sparse_gqa,
    policy=POLICY,
    solutions=(
        Solution("sdpa", sparse_gqa.sdpa),
        third_party("sglang_triton", sparse_gqa.sglang_triton, "sglang"),
        third_party("vllm_triton", sparse_gqa.vllm_triton, "vllm"),
    ),
    workloads=_fresh,
    sites=(_VLLM, Site(_SGLANG)),
)
CACHED = replace(
    FRESH,
    name="sparse_gqa_cached",
    description="The same, where each request's keys begin with a cached prefix.",
    inputs={
        **_QKV,
        "indices": int32("tokens listed"),
        "cu_q": int32("boundaries"),
        "cu_k": int32("boundaries"),
        "kv_lens": int32("requests"),
        "scale": FLOAT,
    },
    reference=attention.sparse_gqa_cached,
    solutions=(
        Solution("sdpa", sparse_gqa.sdpa_cached),
        third_party("sglang_triton", sparse_gqa.sglang_triton_cached, "sglang"),
        third_party("vllm_triton", sparse_gqa.vllm_triton_cached, "vllm"),
    ),
    workloads=_cached,
    sites=(_VLLM, Site(f"{_SGLANG}_ck")),
)
MLA = Family(
    "sparse_mla",
    "attention",
    "Each query attends to a sink and its first topk_length latents. Those out of range are holes.",
    inputs={
        "q": bf16("tokens heads D"),
        "kv": bf16("keys kv_heads D"),
        "indices": int32("tokens kv_heads listed"),
        "sm_scale": FLOAT,
        "attn_sink": fp32("heads"),
        "topk_length": int32("tokens"),
    },
    outputs={"out": bf16("tokens heads D")},
    constants={"kv_heads": 1, "D": 512},
    reference=attention.sparse_mla,
    policy=POLICY,
    solutions=(
        Solution("sdpa", sparse_mla.sdpa),
        Solution("flash_mla", sparse_mla.flash_mla, ("sm_90", "sm_100"), ("flash_mla",)),
        Solution("vllm_flash_mla", sparse_mla.vllm_flash_mla, ("sm_90", "sm_100"), ("vllm",)),
    ),
    workloads=_latents,
    sites=(
        Site("vllm.third_party.flashmla.flash_mla_interface:flash_mla_sparse_fwd"),
        Site("sglang.kernels.ops.attention.flash_mla_interface:flash_mla_sparse_fwd"),
    ),
)
FAMILIES = (FRESH, CACHED, MLA)
