"""The large-batch kernels against the decode kernel: on the GPU, or emulated, all but Hopper's."""

import itertools

import pytest
import torch

from kernel_routes.kernels.gemm import reduce_partials, summation
from kernel_routes.kernels.gemm.plain_gemm import Schedule, prepare
from kernel_routes.kernels.norm import gated_silu
from kernel_routes.tiles import Tile
from support import launches
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    poisoned,
    relative_error,
)

pytestmark = pytest.mark.usefixtures("emulate_on_the_cpu")
BOTH_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(params=[None, (2, 1), (1, 2)], ids=["portable", "hopper-2x1", "hopper-1x2"])
def cluster(request, device):
    if request.param and (device == "cpu" or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("needs a Hopper GPU")
    return request.param


def decode(x, weight, bias=None, segments=8, fp32=True):
    return launches.decode(x, [weight], Tile(1, 32, 2, segments=segments), bias, [0] * fp32)[0]


def gemm(x, weight, schedule, bias=None, segments=8, fp32=True):
    out = poisoned(x, len(weight), fp32)
    prepare(0, x, weight, out, segments, schedule)(x, weight, bias, out)
    return out


def operands(device, columns, dtype=torch.bfloat16):
    """More than one tile each way, and on a GPU more tiles than it runs at once."""
    tokens, rows = (2440, 1176) if device == "cuda" else (136, 72)
    shapes = (tokens, columns), (rows, columns), (rows,)
    return [gaussian(*s, seed=i, device=device, dtype=dtype) for i, s in enumerate(shapes)]


# Segments of a stage and a step, with the last one short; and segments that are empty.
@pytest.mark.parametrize("columns", [600, 40])
def test_every_split_gives_the_bits_of_the_decode_kernel(cluster, columns, device):
    x, weight, bias = operands(device, columns)
    expected = decode(x, weight, bias)
    assert relative_error(expected, exact_linear(x, weight, bias)) < 1e-6
    for splits in (1, 2, 4, 8):
        assert_same_bits(gemm(x, weight, Schedule(splits, cluster), bias), expected)


@BOTH_DTYPES
def test_transposed_operands_give_the_same_bits(cluster, dtype, device):
    x, weight, bias = operands(device, 88, dtype)
    expected = decode(x, weight, bias, segments=1, fp32=False)
    assert relative_error(expected, exact_linear(x, weight, bias)) < 2**-8
    for a, b in itertools.product(*((t, t.T.contiguous().T) for t in (x, weight))):
        assert_same_bits(gemm(a, b, Schedule(1, cluster), bias, segments=1, fp32=False), expected)


def test_nothing_around_a_view_is_read(cluster, device):
    x, weight = gaussian(35, 77, device=device), gaussian(24, 77, seed=1, device=device)
    offset = 8 if cluster else 1
    a, b = (inside_nans(t, offset, -t.shape[1] % 8) for t in (x, weight.T))
    assert_same_bits(gemm(a, b.T, Schedule(1, cluster)), decode(x, weight))


@pytest.mark.parametrize("shards", [2, 4, 8])
def test_shards_of_the_decode_kernel_are_subtrees(shards, device):
    x, weight = gaussian(3, 640, device=device), gaussian(21, 640, seed=1, device=device)
    bias, pairs = (
        gaussian(21, device=device),
        zip(x.chunk(shards, 1), weight.chunk(shards, 1), strict=True),
    )
    parts = torch.stack([decode(*pair, segments=8 // shards) for pair in pairs])
    out = x.new_empty((3, 21))
    reduce_partials.prepare(0, parts, out, x.dtype)(parts, bias, out)
    assert_same_bits(out, decode(x, weight, bias, fp32=False))
    assert_same_bits(out, (summation.tree_sum(parts) + bias).to(out))


@BOTH_DTYPES
def test_gated_silu_and_its_gradients_against_float64(dtype, device):
    inputs = [gaussian(3, 1371, scale=3, seed=i, device=device, dtype=dtype) for i in range(3)]
    outputs = [torch.full_like(inputs[0], float("nan")) for _ in range(4)]
    gated_silu.prepare(0, inputs[0], backward=False)(outputs[0], *inputs[:2])
    gated_silu.prepare(0, inputs[0], backward=True)(*outputs[1:], *inputs)
    gate, up = (tensor.double().requires_grad_() for tensor in inputs[:2])
    exact = torch.nn.functional.silu(gate) * up
    exact.backward(inputs[2].double())
    assert_same_bits(outputs[0], outputs[1])
    for out, expected in zip(outputs[1:], (exact.detach(), gate.grad, up.grad), strict=True):
        assert relative_error(out, expected) < torch.finfo(dtype).eps / 2
