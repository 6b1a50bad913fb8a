"""What lies between a layer's GEMMs: RMSNorm and the gated activation."""

from dataclasses import replace

from kernel_routes.validate.suite.definitions.linear import ROUNDED_ONCE
from kernel_routes.validate.suite.family import (
    BOOL,
    FLOAT,
    Family,
    Solution,
    Workloads,
    bf16,
    third_party,
)
from kernel_routes.validate.suite.references import norm_activation as references
from kernel_routes.validate.suite.solutions import norm_activation as solutions
from kernel_routes.validate.trace.writer import Random

_ROUNDED_TWICE = {"rtol": 2**-6, "rms_tol": 2e-4}
_EPS = 1e-6


def _batches(on_gpu: bool) -> tuple[int, ...]:
    return (1, 32, 2048) if on_gpu else (3,)


def _heads(on_gpu: bool) -> Workloads:
    for tokens in _batches(on_gpu):
        yield str(tokens), (Random((tokens, 32 if on_gpu else 2, 128)), Random((128,)), _EPS, False)
    yield "ragged-small-gemma", (Random((5, 1, 1153), 1e-3), Random((1153,), 0.1), _EPS, True)


def _streams(on_gpu: bool) -> Workloads:
    hidden = 4096 if on_gpu else 200
    for tokens in _batches(on_gpu):
        x, residual = Random((tokens, hidden)), Random((tokens, hidden), 4)
        yield str(tokens), (x, residual, Random((hidden,)), _EPS)


def _gates(on_gpu: bool) -> Workloads:
    for tokens in _batches(on_gpu):
        yield str(tokens), (Random((tokens, 24576 if on_gpu else 74), 2),)


NORM = Family(
    "rms_norm",
    "rmsnorm",
    "RMSNorm of each head, times the weight, or if it is zero-centered, one more than that.",
    inputs={
        "x": bf16("tokens heads H"),
        "weight": bf16("H"),
        "eps": FLOAT,
        "zero_centered": BOOL,
    },
    outputs={"out": bf16("tokens heads H")},
    reference=references.rms_norm,
    policy={"outputs": {"out": ROUNDED_ONCE}},
    solutions=(Solution("dependent", solutions.norm), Solution("torch", solutions.torch_norm)),
    workloads=_heads,
)
ADD_NORM = Family(
    "add_rms_norm",
    "rmsnorm",
    "RMSNorm of x + residual, and that sum.",
    inputs={"x": bf16("tokens H"), "residual": bf16("tokens H"), "weight": bf16("H"), "eps": FLOAT},
    outputs={"out": bf16("tokens H"), "total": bf16("tokens H")},
    reference=references.add_rms_norm,
    # Other kernels norm the unrounded sum, or round ahead of the weight.
    policy={
        "outputs": {"out": _ROUNDED_TWICE, "total": ROUNDED_ONCE},
        "diagnostic": {"outputs": {"out": ROUNDED_ONCE}},
    },
    solutions=(
        Solution("dependent", solutions.add_norm),
        Solution("torch", solutions.torch_add_norm),
        third_party("vllm", solutions.vllm_add_norm, "vllm"),
    ),
    workloads=_streams,
)
SILU = Family(
    "silu_and_mul",
    "activation",
    "silu(gate) * up, where x holds gate and then up.",
    inputs={"x": bf16("tokens gate_and_up")},
    outputs={"out": bf16("tokens I")},
    output_axes=lambda inputs: {"I": inputs["x"].shape[1] // 2},
    reference=references.silu_and_mul,
    policy={"outputs": {"out": _ROUNDED_TWICE}},
    solutions=(Solution("dependent", solutions.silu), Solution("torch", solutions.torch_silu)),
    workloads=_gates,
)
GELU_TANH = replace(
    SILU,
    name="gelu_tanh_and_mul",
    description="gelu(gate) * up, with GELU in its tanh form.",
    reference=references.gelu_tanh_and_mul,
    solutions=(
        Solution("dependent", solutions.gelu_tanh),
        Solution("torch", solutions.torch_gelu_tanh),
    ),
)
FAMILIES = (NORM, ADD_NORM, SILU, GELU_TANH)
