"""The gated residual: whole, as SGLang calls it, and its first half, as vLLM does."""

from kernel_routes.validate.suite.definitions.linear import ROUNDED_IN_PARTS
from kernel_routes.validate.suite.family import Family, Solution, Workloads, bf16, third_party
from kernel_routes.validate.suite.references import products
from kernel_routes.validate.suite.references.products import STREAMS
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import gated_residual
from kernel_routes.validate.trace.writer import Random

_ACTIVATED = {"rtol": 2**-6, "rms_tol": 0.03}
_VLLM = "vllm.models.qwen4_exp.nvidia.hyperconnection:GatedResidual"


def _sizes(on_gpu: bool) -> tuple[int, int]:
    return (STREAMS * 2560, 320) if on_gpu else (STREAMS * 32, 24)


def _whole(on_gpu: bool) -> Workloads:
    width, rank = _sizes(on_gpu)
    down = Random((rank, width), 2 * width**-0.5)
    up = Random((width, rank), 2 * rank**-0.5)
    for tokens in (1, 8, 13):
        yield str(tokens), (Random((tokens, width)), down, up)


def _down(on_gpu: bool) -> Workloads:
    width, rank = _sizes(on_gpu)
    for tokens in (1, 1024 if on_gpu else 35):
        yield str(tokens), (Random((tokens, width)), Random((rank + 16, width), 2 * width**-0.5))


WHOLE = Family(
    "gated_residual",
    "gated_residual",
    "The mean over four streams of sigmoid(silu(xn @ w_down.T / 4) @ w_up.T) * xn, for decode.",
    inputs={"xn": bf16("tokens width"), "w_down": bf16("rank width"), "w_up": bf16("width rank")},
    outputs={"out": bf16("tokens hidden")},
    output_axes=lambda inputs: {"hidden": inputs["xn"].shape[1] // STREAMS},
    reference=products.gated_residual,
    # SGLang's kernel sums with atomics.
    policy={
        "outputs": {"out": _ACTIVATED},
        "repeatable": False,
        "diagnostic": {"repeatable": True},
    },
    solutions=(
        Solution("gated", gated_residual.gated),
        Solution("cublas", gated_residual.cublas),
        third_party("sglang_fused", gated_residual.sglang_fused, "sglang"),
        third_party("vllm_invariant", gated_residual.vllm_invariant, "vllm"),
    ),
    workloads=_whole,
    sites=(
        Site(f"{_VLLM}._up_gate_mix"),
        Site(
            "sglang.kernels.ops.gemm.hc_mix:fused_hc_mix",
            names={"xn": "hyper_input_normed"},
            implied=("hc", "hs"),
        ),
    ),
)
DOWN = Family(
    "gated_residual_down",
    "gated_residual",
    "silu(down / 4) and the injection, from a weight of rank, 4 and 12 unused rows.",
    inputs={"xn": bf16("tokens width"), "weight": bf16("rows width")},
    outputs={"lowrank": bf16("tokens rank"), "inject": bf16("tokens streams")},
    constants={"streams": STREAMS},
    output_axes=lambda inputs: {"rank": inputs["weight"].shape[0] - 16},
    reference=products.gated_down,
    policy={"outputs": {"lowrank": _ACTIVATED, "inject": ROUNDED_IN_PARTS}},
    solutions=(
        Solution("gated", gated_residual.gated_down),
        Solution("cublas", gated_residual.cublas_down),
    ),
    workloads=_down,
    sites=(Site(f"{_VLLM}._down_and_inject"),),
)
FAMILIES = (WHOLE, DOWN)
