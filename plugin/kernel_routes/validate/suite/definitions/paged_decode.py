"""Decode attention on a paged KV cache."""

import torch

from kernel_routes.tiles import ceil_div
from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.family import FLOAT, Family, Solution, Workloads, bf16, int32
from kernel_routes.validate.suite.references import attention
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import paged_decode
from kernel_routes.validate.trace.writer import Random

_PAGE_SIZE = 16
# Requests at once, with the tokens of each one's prompt and of its answer.
_LONG_LOADS = ((32, 1024, 2048), (8, 12000, 400), (96, 256, 768))


def _batches(on_gpu: bool) -> dict[str, list[int]]:
    """Lengths by name. In a long load, the requests are at all stages of their answers."""
    batches = {"ragged-rescaled": [1, 15, 16, 17, 300]}
    for requests, prompt, answer in _LONG_LOADS if on_gpu else ((3, 20, 30),):
        lengths = [prompt + answer * (i + 1) // requests for i in range(requests)]
        batches[f"{requests}-of-{prompt}-and-{answer}"] = lengths
    return batches


def _workloads(on_gpu: bool) -> Workloads:
    heads, kv_heads, size = (32, 8, 128) if on_gpu else (4, 2, 64)  # Qwen3-4B's and Qwen3-8B's.
    for name, lengths in _batches(on_gpu).items():
        counts = values.integers(ceil_div(length, _PAGE_SIZE) for length in lengths)
        pages = int(counts.sum())
        is_used = torch.arange(int(counts.max())) < counts[:, None]
        table = torch.zeros(is_used.shape, dtype=torch.int32)
        table[is_used] = torch.randperm(pages, generator=values.seeded(0), dtype=torch.int32)
        q = Random((len(lengths), heads, size))
        cache = Random((pages, _PAGE_SIZE, kv_heads, size))
        scale = 0.2 if name.endswith("rescaled") else size**-0.5
        yield name, (q, cache, cache, values.integers(lengths), table, scale)


_CACHE = bf16("pages page_size kv_heads D")
DECODE = Family(
    "gqa_paged_decode",
    "gqa_paged",
    "Each request's one query attends to the first cache_seqlens keys on its pages.",
    inputs={
        "q": bf16("requests heads D"),
        "k_cache": _CACHE,
        "v_cache": _CACHE,
        "cache_seqlens": int32("requests"),
        "page_table": int32("requests columns"),
        "softmax_scale": FLOAT,
    },
    outputs={"out": bf16("requests heads D")},
    reference=attention.paged_decode,
    # A mean of many values is small, so an absolute tolerance would pass almost anything.
    policy={"outputs": {"out": {"rtol": 2**-7, "rms_tol": 2**-5}}},
    solutions=(
        Solution("packed", paged_decode.packed, ("cpu", "sm_80+"), prepares=True),
        Solution("sdpa", paged_decode.sdpa, prepares=True),
        Solution("vllm_flash", paged_decode.vllm_flash, ("sm_80+",), ("vllm",), prepares=True),
        Solution("sglang_flash", paged_decode.sglang_flash, ("sm_90",), ("sglang",), prepares=True),
    ),
    workloads=_workloads,
    sites=(
        Site(
            "vllm.vllm_flash_attn.flash_attn_interface:flash_attn_varlen_func",
            names={
                "k_cache": "k",
                "v_cache": "v",
                "cache_seqlens": "seqused_k",
                "page_table": "block_table",
            },
            implied=("max_seqlen_q", "cu_seqlens_q", "max_seqlen_k"),
        ),
        Site(
            "sglang.kernels.ops.attention.flash_attention_v3:flash_attn_with_kvcache",
            reshape="q has an axis of 1 for its tokens, unless cu_seqlens_q is given",
        ),
    ),
)
FAMILIES = (DECODE,)
