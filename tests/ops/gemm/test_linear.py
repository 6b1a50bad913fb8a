from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kernel_routes.formats.stored import PLAIN
from kernel_routes.kernels.gemm import decode_gemm
from kernel_routes.ops import deterministic_linear, pack, packed_linear, plain_linear
from kernel_routes.tiles import Tile
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    relative_error,
    weight_with_escapes,
)

SHAPES = [(3, 8), (40, 576), (33, 1001), (256, 4096), (16, 20000)]


def assert_as_accurate_as_torch(x, weight, bias=None):
    out, exact = packed_linear(x, pack(weight), bias), exact_linear(x, weight, bias)
    stock = torch.nn.functional.linear(x, weight, bias)
    assert relative_error(out, exact) <= 1.1 * relative_error(stock, exact)
    if len(x) <= 32 or not x.is_cuda:
        assert_same_bits(out, plain_linear(x, weight, bias))


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("tokens", [1, 8, 13, 32, 41])
@pytest.mark.parametrize("shape", SHAPES)
def test_against_float64(shape, tokens, with_bias, device):
    bias = gaussian(shape[0], seed=2, device=device) if with_bias else None
    x = gaussian(tokens, shape[1], seed=1, device=device)
    assert_as_accurate_as_torch(x, weight_with_escapes(*shape, device=device), bias)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 12288), (24576, 4096), (7168, 2048)])
def test_against_float64_at_full_size(shape):
    weight = (0.02 * torch.randn(shape, device="cuda")).bfloat16()
    for tokens in (1, 8, 16, 32):
        assert_as_accurate_as_torch(gaussian(tokens, shape[1], device="cuda"), weight)


def test_against_float64_on_trained_weights(smollm2, device):
    tensors = load_file(Path(smollm2, "model.safetensors"))
    names = [n for n, t in tensors.items() if t.ndim == 2 and n.split(".")[2] in ("0", "15", "29")]
    assert len(names) >= 7
    for name in names:
        weight = tensors[name].to(device)
        for tokens in (1, 16):
            assert_as_accurate_as_torch(gaussian(tokens, weight.shape[1], device=device), weight)


def test_every_finite_weight_reaches_the_gemm_unchanged(device):
    patterns = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    weight = patterns.where(patterns.isfinite(), 0).view(1024, 64).to(device)
    out = packed_linear(torch.eye(64, dtype=torch.bfloat16, device=device), pack(weight))
    assert_same_bits(out.T, weight.where(weight != 0, 0))  # A sum that starts at +0 loses -0.


def test_nan_and_infinity_stay_in_their_rows(device):
    weight, x = gaussian(32, 576, device=device), gaussian(3, 576, seed=1, device=device).abs()
    weight[3, 79], weight[20, 80] = float("nan"), float("inf")
    out = packed_linear(x, pack(weight))
    assert out[:, 3].isnan().all()
    assert out[:, 20].isposinf().all()
    assert (~out.isfinite()).sum() == 6


def test_bits_depend_on_neither_the_batch_nor_the_other_rows(device):
    weight, x = weight_with_escapes(96, 2048, device=device), gaussian(40, 2048, device=device)
    packed = pack(weight)
    whole = deterministic_linear(x, packed)
    for rows in (slice(0, 1), slice(5, 12), slice(20, 36), slice(3, 35)):
        assert_same_bits(packed_linear(x[rows], packed), whole[rows])
    assert_same_bits(packed_linear(x, pack(weight[7:50])), whole[:, 7:50])


@pytest.mark.parametrize(("offset", "padding"), [(8, 8), (1, 0), (0, 3)])
@pytest.mark.parametrize("columns", [72, 577])
def test_views_give_the_same_bits_and_read_nothing_around_them(columns, offset, padding, device):
    weight, x = weight_with_escapes(21, columns, device=device), gaussian(5, columns, device=device)
    expected, view = plain_linear(x, weight), inside_nans(x, offset, padding)
    assert_same_bits(packed_linear(view, pack(weight)), expected)
    assert_same_bits(plain_linear(view, inside_nans(weight, offset, padding)), expected)
    assert_same_bits(plain_linear(x.T.contiguous().T, weight), expected)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (0, 64)])
def test_leading_dimensions_are_kept(shape, device):
    x, weight = gaussian(*shape, device=device), gaussian(24, 64, seed=1, device=device)
    out = packed_linear(x, pack(weight))
    assert_same_bits(out, plain_linear(x.view(-1, 64), weight).view(*shape[:-1], 24))


def test_bad_input_is_named():
    weight, x = gaussian(16, 64), gaussian(2, 64)
    packed = pack(weight)
    with pytest.raises(TypeError, match=r"packed from torch\.bfloat16, but x is torch\.float16"):
        packed_linear(x.half(), packed)
    with pytest.raises(TypeError, match="x must be bfloat16 or float16"):
        plain_linear(x.float(), weight.float())
    with pytest.raises(ValueError, match=r"expected \[2, 64\]"):
        packed_linear(x[:, :32], packed)
    with pytest.raises(ValueError, match=r"bias has shape \[8\]"):
        packed_linear(x, packed, gaussian(8))
    with pytest.raises(TypeError, match=r"must come from pack\(\)"):
        packed_linear(x, weight)
    with pytest.raises(ValueError, match="not a packed weight"):
        torch.ops.kernel_routes.linear(
            x, [None], [packed.data], [packed.format_number], [160], None, [False], None, False
        )


def test_a_gradient_is_refused_aloud():
    out = packed_linear(gaussian(2, 64).requires_grad_(), pack(gaussian(16, 64)))
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


def test_the_ops_are_registered_correctly(device):
    weight, x = gaussian(32, 64, device=device), gaussian(3, 64, device=device)
    op, bias, packed = torch.ops.kernel_routes.linear, gaussian(32, device=device), pack(weight)
    as_packed = [weight], [packed.data], [packed.format_number], [32]
    torch.library.opcheck(op, (x, *as_packed, bias, [False], None, False))
    as_plain = [weight], [None], [PLAIN], [0]
    torch.library.opcheck(op, (x, *as_plain, None, [False], 8, False))


def test_compiled_at_512_tokens_and_called_at_one(device):
    packed = pack(gaussian(32, 128, device=device))
    compiled = torch.compile(
        lambda x: packed_linear(x, packed), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for tokens in (512, 1, 9):
        x = gaussian(tokens, 128, device=device)
        assert_same_bits(compiled(x), packed_linear(x, packed))


def test_a_batch_past_the_decode_kernels_grid_is_refused_by_name():
    x, weight = (torch.empty(n, 64, dtype=torch.bfloat16, device="meta") for n in (2_097_121, 16))
    with pytest.raises(ValueError, match=r"limit is 65,535\. Split the batch"):
        decode_gemm.prepare(0, x, [weight], [x[:, :16]], Tile(1, 32, 2))


@pytest.mark.gpu
def test_a_batch_of_over_two_million_tokens():
    x, weight = gaussian(3, 64).cuda(), gaussian(16, 64, seed=1).cuda()
    out = plain_linear(x.repeat(700_000, 1), weight)
    assert_same_bits(out[-3:], plain_linear(x, weight))
