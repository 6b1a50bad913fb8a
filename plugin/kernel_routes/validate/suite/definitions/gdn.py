"""Gated DeltaNet, with SGLang's arguments. The kernels bring q and k to unit length."""

from torch import Tensor

from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.family import (
    FLOAT,
    Family,
    Solution,
    Workloads,
    bf16,
    fp32,
    int32,
    third_party,
)
from kernel_routes.validate.suite.references import gdn
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import gdn_decode, gdn_prefill, gdn_recurrent
from kernel_routes.validate.trace.writer import Random

_D = 128
_USUAL_SCALE = _D**-0.5
_OTHER_SCALE = 0.3
_STATES = fp32("pool value_heads V K")
_QKV = {
    "q": bf16("tokens heads K"),
    "k": bf16("tokens heads K"),
    "v": bf16("tokens value_heads V"),
}
_OUR_HARDWARE = "cpu", "sm_80+"
_LAYOUT = "q, k and v have a leading axis of 1"
_IN_PLACE = "it writes the new states into the pool"


def _heads(on_gpu: bool) -> tuple[int, int]:
    return (16, 32) if on_gpu else (2, 4)


def _qkv(tokens: int, on_gpu: bool) -> list[Random]:
    heads, value_heads = _heads(on_gpu)
    return [Random((tokens, count, _D)) for count in (heads, heads, value_heads)]


def _pool(sequences: int, heads: int) -> tuple[Random, Tensor]:
    """More slots than sequences, and those out of order."""
    return Random((sequences + 2, heads, _D, _D), 0.1), values.integers(range(sequences, 0, -1))


def _steps(on_gpu: bool) -> Workloads:
    heads = _heads(on_gpu)[1]
    # Gates of that spread saturate the softplus and the sigmoid at both ends.
    for name, tokens, spread, scale in (
        ("usual", 8 if on_gpu else 1, 1, _USUAL_SCALE),
        ("saturated-rescaled", 3, 20, _OTHER_SCALE),
    ):
        gate = Random((tokens, heads), spread)
        per_head = Random((heads,))
        qkv = _qkv(tokens, on_gpu)
        yield name, (per_head, gate, per_head, *qkv, gate, *_pool(tokens, heads), scale)


def _sequences(on_gpu: bool) -> Workloads:
    heads = _heads(on_gpu)[1]
    for name, lengths, scale in (
        ("usual", (512,) if on_gpu else (5,), _USUAL_SCALE),
        ("ragged-rescaled", (1, 63, 64, 65, 130) if on_gpu else (1, 9, 3), _OTHER_SCALE),
    ):
        tokens = sum(lengths)
        g = -(values.normal(tokens, heads) - 3).exp()
        beta = values.normal(tokens, heads, seed=1).sigmoid()
        pool = _pool(len(lengths), heads)
        starts = values.boundaries(lengths)
        yield name, (*_qkv(tokens, on_gpu), g, beta, scale, *pool, starts)


DECODE = Family(
    "gdn_decode",
    "gdn",
    "One token for each sequence. The pool is left alone, and the new states are returned.",
    inputs={
        "A_log": fp32("value_heads"),
        "a": bf16("tokens value_heads"),
        "dt_bias": fp32("value_heads"),
        **_QKV,
        "b": bf16("tokens value_heads"),
        "initial_state_source": _STATES,
        "initial_state_indices": int32("tokens"),
        "scale": FLOAT,
    },
    outputs={"out": _QKV["v"], "new_state": fp32("tokens value_heads V K")},
    constants={"K": _D, "V": _D},
    reference=gdn.decode,
    policy={
        "outputs": {
            "out": {"rtol": 2**-7, "rms_tol": 1e-3},
            "new_state": {"rtol": 1e-3, "rms_tol": 1e-3},
        }
    },
    solutions=(
        Solution("recurrent", gdn_recurrent.decode, _OUR_HARDWARE),
        third_party("flashinfer", gdn_decode.flashinfer, "flashinfer", "sm_90+"),
        third_party("sglang_triton", gdn_decode.sglang_triton, "sglang"),
        third_party("vllm_triton", gdn_decode.vllm_triton, "vllm"),
    ),
    workloads=_steps,
    sites=(
        Site(
            "vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating"
            ":fused_sigmoid_gating_delta_rule_update",
            names={
                "initial_state_source": "initial_state",
                "initial_state_indices": "ssm_state_indices",
            },
            reshape=_LAYOUT,
        ),
        Site(
            "sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent"
            ":fused_sigmoid_gating_delta_rule_update",
            implied=("softplus_beta", "softplus_threshold"),
            reshape=_LAYOUT,
            adapter=_IN_PLACE,
        ),
    ),
)
_CHUNKED = {"rtol": 2**-6, "rms_tol": 0.1}  # Chunked kernels round the state to BF16 to multiply.
PREFILL = Family(
    "gdn_prefill",
    "gdn",
    "Packed sequences, where g is the logarithm of the decay. The pool is left alone.",
    inputs={
        **_QKV,
        "g": fp32("tokens value_heads"),
        "beta": fp32("tokens value_heads"),
        "scale": FLOAT,
        "initial_state": _STATES,
        "initial_state_indices": int32("sequences"),
        "cu_seqlens": int32("boundaries"),
    },
    outputs={"out": _QKV["v"], "final_state": fp32("sequences value_heads V K")},
    constants={"K": _D, "V": _D},
    reference=gdn.prefill,
    policy={"outputs": {"out": _CHUNKED, "final_state": _CHUNKED}},
    solutions=(
        Solution("recurrent", gdn_recurrent.prefill, _OUR_HARDWARE),
        third_party("flashinfer", gdn_prefill.flashinfer, "flashinfer", "sm_90+"),
        third_party("sglang_triton", gdn_prefill.sglang_triton, "sglang"),
        third_party("vllm_triton", gdn_prefill.vllm_triton, "vllm"),
    ),
    workloads=_sequences,
    sites=(
        Site(
            "vllm.third_party.flash_linear_attention.ops.chunk:chunk_gated_delta_rule",
            reshape=_LAYOUT,
        ),
        Site(
            "sglang.kernels.ops.attention.fla.chunk:chunk_gated_delta_rule",
            reshape=_LAYOUT,
            adapter=_IN_PLACE,
        ),
    ),
)
FAMILIES = (DECODE, PREFILL)
