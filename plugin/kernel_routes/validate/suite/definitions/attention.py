"""Attention within audio clips, and within windows of a video."""

from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.family import (
    BOOL,
    FLOAT,
    INT,
    Family,
    Solution,
    Workloads,
    bf16,
    int32,
    third_party,
)
from kernel_routes.validate.suite.references import attention
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import audio_attention, neighbourhood_attention
from kernel_routes.validate.trace.writer import Random

# For values of unit size. Kernels round the scaled queries and the probabilities to BF16.
POLICY = {"outputs": {"out": {"atol": 2**-6, "rtol": 2**-6}}}


def _clips(on_gpu: bool) -> Workloads:
    heads, size = (20, 64) if on_gpu else (2, 16)
    for name, lengths, scale in (
        ("even", (104,) * 8 if on_gpu else (6, 6), size**-0.5),
        ("ragged-rescaled", (1, 127, 129, 750, 13) if on_gpu else (1, 17, 4), 0.1),
    ):
        x = Random((sum(lengths), heads, size))
        yield name, (x, x, x, values.boundaries(lengths), scale, max(lengths))


def _grids(on_gpu: bool) -> Workloads:
    x = Random((1, 5, 12, 16, 4, 64) if on_gpu else (2, 4, 4, 5, 2, 16))
    yield "causal", (x, x, x, 3, 3, 5, True)
    yield "even-and-oversized", (x, x, x, 2, 4, 17, False)


_PACKED = bf16("tokens heads D")
AUDIO = Family(
    "audio_attention",
    "attention",
    "Attention with no mask within each clip of a packed batch.",
    inputs={
        **dict.fromkeys("qkv", _PACKED),
        "cu_seqlens": int32("boundaries"),
        "softmax_scale": FLOAT,
        "max_seqlen": INT,
    },
    outputs={"out": _PACKED},
    reference=attention.audio,
    policy=POLICY,
    solutions=(
        Solution("sdpa", audio_attention.sdpa),
        third_party("sglang_triton", audio_attention.sglang_triton, "sglang"),
        third_party("vllm_triton", audio_attention.vllm_triton, "vllm"),
    ),
    workloads=_clips,
    sites=(
        Site(
            "vllm.v1.attention.ops.vit_attn_wrappers:triton_attn_wrapper",
            names={"softmax_scale": "scale"},
            implied=("batch_size",),
            reshape="q, k and v have a leading axis of 1",
        ),
        Site(
            "sglang.srt.layers.attention.vision:VisionTritonAttention.forward",
            implied=("bsz", "seq_len"),
        ),
    ),
)
_GRID = bf16("batch T H W heads D")
_WINDOW = ("window_frames", "window_rows", "window_columns")
NEIGHBOURHOOD = Family(
    "neighbourhood_attention",
    "attention",
    "Attention within a window that shifts inward at the borders. Only time can be causal.",
    inputs={**dict.fromkeys("qkv", _GRID), **dict.fromkeys(_WINDOW, INT), "is_causal": BOOL},
    outputs={"out": _GRID},
    reference=attention.neighbourhood,
    policy=POLICY,
    solutions=(
        Solution("sdpa", neighbourhood_attention.sdpa),
        third_party("sglang_flex", neighbourhood_attention.sglang_flex, "sglang"),
        third_party("natten", neighbourhood_attention.natten, "natten"),
    ),
    workloads=_grids,
    sites=(
        Site(
            "sglang.multimodal_gen.runtime.models.vaes.flux3_neighborhood_attention"
            ":neighborhood_attention",
            names=dict.fromkeys(_WINDOW, "kernel_size"),
            reshape="kernel_size and is_causal are lists, which the Trace format lacks",
        ),
    ),
)
FAMILIES = (AUDIO, NEIGHBOURHOOD)
