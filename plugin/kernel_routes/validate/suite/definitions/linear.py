"""Linear layers at decode and prefill sizes, and the gated FFN."""

from dataclasses import replace

from kernel_routes.validate.suite import values
from kernel_routes.validate.suite.family import (
    Family,
    Solution,
    Workloads,
    bf16,
    third_party,
)
from kernel_routes.validate.suite.references import products
from kernel_routes.validate.suite.sites import Site
from kernel_routes.validate.suite.solutions import linear
from kernel_routes.validate.trace.writer import Random

# One step of BF16. cuBLAS may also round the parts of a split sum, which the diagnostic shows.
ROUNDED_ONCE = {"rtol": 2**-7, "rms_tol": 2e-4}
ROUNDED_IN_PARTS = {"rtol": 2**-7, "rms_tol": 2**-6}
_QWEN3_8B = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))


def _gemm(tokens: int, rows: int, columns: int) -> tuple[str, tuple[Random, Random, None]]:
    inputs = Random((tokens, columns)), Random((rows, columns), 0.02), None
    return f"{tokens}x{rows}x{columns}", inputs


def _small_batches(on_gpu: bool) -> Workloads:
    shapes = _QWEN3_8B if on_gpu else ((32, 128),)
    for rows, columns in shapes:
        yield from (_gemm(tokens, rows, columns) for tokens in (1, 8))
    yield "ragged-escapes-bias", (Random((3, 200)), values.with_escapes(37, 200), Random((37,)))


def _large_batches(on_gpu: bool) -> Workloads:
    batches = (128, 2048) if on_gpu else (40,)
    for tokens in batches:
        yield _gemm(tokens, *((4096, 4096) if on_gpu else (32, 128)))
    yield "ragged-bias", (Random((67, 200)), Random((37, 200), 0.02), Random((37,)))


def _ffns(on_gpu: bool) -> Workloads:
    hidden, inner = (4096, 12288) if on_gpu else (64, 128)
    gate = Random((inner, hidden), hidden**-0.5)
    down = Random((hidden, inner), 0.02)
    batches = (1, 129) if on_gpu else (3,)
    for tokens in batches:
        yield str(tokens), (Random((tokens, hidden)), gate, gate, down)


_CUBLAS = Solution("cublas", linear.cublas)
_DETERMINISTIC = Solution("deterministic", linear.deterministic)
_SGLANG = Site(
    "sglang.srt.layers.quantization.unquant:UnquantizedLinearMethod.apply", implied=("layer",)
)
SMALL_BATCH = Family(
    "linear_small_batch",
    "gemm",
    "x @ weight.T + bias, for decode.",
    inputs={
        "x": bf16("tokens K"),
        "weight": bf16("N K"),
        "bias": replace(bf16("N"), optional=True),
    },
    outputs={"out": bf16("tokens N")},
    reference=products.linear,
    policy={"outputs": {"out": ROUNDED_IN_PARTS}, "diagnostic": {"outputs": {"out": ROUNDED_ONCE}}},
    solutions=(
        Solution("packed", linear.packed, prepares=True),
        Solution("plain", linear.plain),
        _DETERMINISTIC,
        _CUBLAS,
    ),
    workloads=_small_batches,
    sites=(
        Site("vllm.model_executor.layers.utils:default_unquantized_gemm", implied=("layer",)),
        _SGLANG,
    ),
)
LARGE_BATCH = replace(
    SMALL_BATCH,
    name="linear_large_batch",
    description="x @ weight.T + bias, for prefill.",
    solutions=(
        _DETERMINISTIC,
        _CUBLAS,
        third_party("vllm_invariant", linear.vllm_invariant, "vllm"),
    ),
    workloads=_large_batches,
)
FFN = Family(
    "gated_ffn",
    "gemm",
    "(silu(x @ gate.T) * (x @ up.T)) @ down.T",
    inputs={"x": bf16("tokens H"), "gate": bf16("I H"), "up": bf16("I H"), "down": bf16("H I")},
    outputs={"out": bf16("tokens H")},
    reference=products.ffn,
    policy={"outputs": {"out": {"rtol": 2**-7, "rms_tol": 0.03}}},  # The activations are rounded.
    solutions=(
        Solution("deterministic", linear.deterministic_ffn),
        Solution("module", linear.ffn_module),
        Solution("cublas", linear.cublas_ffn),
    ),
    workloads=_ffns,
    sites=(
        Site("vllm.model_executor.models.llama:LlamaMLP.forward"),
        Site("sglang.srt.models.llama:LlamaMLP.forward"),
    ),
)
FAMILIES = (SMALL_BATCH, LARGE_BATCH, FFN)
