"""Batches that go to cuBLAS are summed in FP32 and rounded once, like all others."""

import pytest
import torch

from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.gemm import cublas, heuristics
from kernel_routes.ops import pack, packed_linear
from support.graphs import capture
from support.tensors import assert_same_bits, exact_linear, gaussian, inside_nans, poisoned

SWITCHES = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def operands(tokens, rows, columns, device, dtype=torch.bfloat16):
    """The bias is strided, and as large as the sums, so that an early rounding shows."""
    options = {"device": device, "dtype": dtype}
    # Cast from BF16, so that it packs.
    weight = gaussian(rows, columns, scale=columns**-0.5, device=device).to(dtype)
    bias = gaussian(2 * rows, seed=2, **options)[::2]
    return gaussian(tokens, columns, seed=1, **options), weight, bias


def assert_rounded_once(out, x, weight, bias):
    """Each value is within half a step of its type, and what FP32 loses on sums of about 1."""
    exact = exact_linear(x, weight, bias)
    limit = exact.abs() * torch.finfo(out.dtype).eps / 2 + 2**-12
    is_bad = ~((out.double() - exact).abs() <= limit)
    assert not is_bad.any(), f"{is_bad.float().mean():.2%} of the values"


def switches():
    return [getattr(torch.backends.cuda.matmul, name) for name in SWITCHES]


@pytest.fixture
def fast_sums():
    """As an engine may set them."""
    before = switches()
    for name in SWITCHES:
        setattr(torch.backends.cuda.matmul, name, True)
    yield
    for name, value in zip(SWITCHES, before, strict=True):
        setattr(torch.backends.cuda.matmul, name, value)


@pytest.mark.gpu
@pytest.mark.usefixtures("fast_sums")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "keep_original"),
    [
        ((5121, 1028, 1096), False),
        ((45, 1027, 333), False),
        ((300, 1026, 4098), False),
        ((5121, 1024, 1096), False),
        ((45, 1028, 1096), True),
        ((40, 256, 8192), True),  # Aligned, and so narrow that cuBLAS splits K.
        ((130, 1024, 4096), True),
    ],
    ids=str,
)
def test_every_value_is_rounded_once(sizes, keep_original, dtype):
    x, weight, bias = operands(*sizes, "cuda", dtype)
    packed = pack(weight, keep_original=keep_original)
    off_boundary = inside_nans(bias[None], 1, 1)[0]
    for each in (None, bias, off_boundary):
        assert_rounded_once(packed_linear(x, packed, each), x, weight, each)
    assert_rounded_once(packed_linear(inside_nans(x, 1, 0), packed, bias), x, weight, bias)
    assert switches() == [True] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1024, 1027])
def test_so_are_bands_of_a_weight_and_a_graph_repeats_them(rows, monkeypatch):
    monkeypatch.setattr(heuristics, "_SCRATCH_BYTES", 300_000)
    x, weight, bias = operands(5130, rows, 520, "cuda")
    packed = pack(weight)
    for each in (None, bias):
        out = packed_linear(x, packed, each)
        assert_rounded_once(out, x, weight, each)
    assert_same_bits(capture(lambda: packed_linear(x, packed, bias))(), out)


def test_the_fp32_result_is_held_in_bands_of_tokens(monkeypatch):
    """As on a GPU before sm_80, whose path torch also runs on the CPU."""
    monkeypatch.setattr(cublas, "_MOST_FP32_VALUES", 20 * 77)
    x, weight, bias = operands(45, 77, 333, "cpu")
    for each in (None, bias):
        cublas.gemm(75, x, weight, each, out := poisoned(x, 77))
        assert_rounded_once(out, x, weight, each)


@pytest.mark.usefixtures("fast_sums")
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.bfloat16, [False, True, True]), (torch.float16, [True, False, False])],
)
def test_torchs_switches_are_off_only_for_the_launch(dtype, expected):
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.mm:
                seen.append(switches())
            return function(*args, **kwargs or {})

    x, weight, _ = operands(40, 16, 64, "cpu", dtype)
    with Watch():
        cublas.gemm(90, x, weight, None, poisoned(x, 16))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            cublas.gemm(90, x[:, :32], weight, None, poisoned(x, 16))
    assert seen == [expected] * 2
    assert switches() == [True] * 3
