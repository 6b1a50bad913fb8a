import dataclasses

import pytest
import torch

from kernel_routes.cuda import device as devices
from kernel_routes.ops import aux_gemv, pack, pack_fp13, plain_linear, unpack
from support import gpus
from support.graphs import capture
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    relative_error,
    weight_with_escapes,
)

C4, C128 = (2048, 512, 64), (1024,)
BOTH_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def weights_of(rows, columns, dtype, device):
    """As a checkpoint in BF16 gives them."""
    return [weight_with_escapes(count, columns, count, device).to(dtype) for count in rows]


def fused(x, weights):
    dtypes = (torch.float32, torch.float32, x.dtype)[: len(weights)]
    return aux_gemv(x, weights, dtypes, constant_weights=True)


def every_route(x, weights, packed, lossy):
    exact = fused(x, weights)
    split = [aux_gemv(x, [w], [out.dtype])[0] for w, out in zip(weights, exact, strict=True)]
    return exact, split, fused(x, packed), fused(x, lossy)


def assert_the_contracts_hold(x, weights, read_as_fp13, results):
    for weight, changed, exact, split, packed, lossy in zip(
        weights, read_as_fp13, *results, strict=True
    ):
        assert exact.is_contiguous()
        assert_same_bits(split, exact)
        assert_same_bits(packed, exact)
        reference = exact_linear(x, weight)
        rounding = relative_error(reference.to(exact), reference)
        assert relative_error(exact, reference) <= 2e-6 + 1.1 * rounding

        moved = changed != weight
        assert_same_bits(lossy[:, ~moved.any(1)], exact[:, ~moved.any(1)])
        if lossy.dtype == torch.float32:
            bound = 4.5e-7 * exact_linear(x.abs(), moved)
            summation_error = 2**-20 * exact_linear(x.abs(), weight.abs())
            assert ((lossy - reference).abs() <= bound + summation_error).all()


@BOTH_DTYPES
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize(("rows", "columns"), [(C4, 4096), (C128, 7168), ((5, 33, 2), 1001)])
def test_the_four_mixed(rows, columns, tokens, dtype, device):
    rows = rows if device == "cuda" else [min(count, 80) for count in rows]
    weights = weights_of(rows, columns, dtype, device)
    x, lossy = gaussian(tokens, columns, device=device, dtype=dtype), [*map(pack_fp13, weights)]
    results = every_route(x, weights, [*map(pack, weights)], lossy)
    assert [out.dtype for out in results[0]] == [torch.float32, torch.float32, dtype][: len(rows)]
    assert_the_contracts_hold(x, weights, [*map(unpack, lossy)], results)


@pytest.mark.gpu
@BOTH_DTYPES
@pytest.mark.parametrize(
    ("arch", "tokens", "columns"),
    [
        (None, 1, 4096),
        (None, 16, 7168),
        (75, 1, 4096),
        (75, 16, 4096),
        (70, 8, 4096),
        (70, 9, 7168),
    ],
)
def test_64_inputs_under_graph_replay_beside_the_main_projection(
    arch, tokens, columns, dtype, monkeypatch
):
    if arch:  # That architecture's code, on this GPU.
        older = dataclasses.replace(devices.gpu(0), arch=arch)
        gpus.pretend(monkeypatch, older)
    main, *weights = weights_of((1536, *C4), columns, dtype, "cuda")
    packed, lossy = [*map(pack, weights)], [*map(pack_fp13, weights)]
    x, side = gaussian(tokens, columns, device="cuda", dtype=dtype), torch.cuda.Stream()

    def layer():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            results = every_route(x, weights, packed, lossy)
        projected = x @ main.T
        torch.cuda.current_stream().wait_stream(side)
        return projected, results

    replay, read_as_fp13 = capture(layer), [*map(unpack, lossy)]
    for seed in range(64):
        x.copy_(gaussian(tokens, columns, seed=seed, dtype=dtype))
        projected, results = replay()
        assert_same_bits(projected, x @ main.T)
        assert_the_contracts_hold(x, weights, read_as_fp13, results)


def test_any_number_and_mix_of_weights(device):
    weights = weights_of((16, 8, 24, 8), 256, torch.bfloat16, device)
    weights[2] = unpack(pack_fp13(weights[2]))
    x = gaussian(2, 3, 256, device=device)
    for mixed in (weights, [weights[0], pack(weights[1]), pack_fp13(weights[2]), weights[3]]):
        for out, weight in zip(aux_gemv(x, mixed, [x.dtype] * 4), weights, strict=True):
            assert_same_bits(out, plain_linear(x, weight))


def test_it_compiles_and_is_registered_correctly(device):
    weights = weights_of((32, 16, 8), 128, torch.bfloat16, device)
    mixed = [pack(weights[0]), weights[1], pack(weights[2], keep_original=True)]
    compiled = torch.compile(
        lambda x: fused(x, mixed), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for tokens in (512, 1, 0):
        x = gaussian(tokens, 128, device=device)
        for out, expected in zip(compiled(x), fused(x, weights), strict=True):
            assert_same_bits(out, expected)
    described = ([None, weights[1]], [mixed[0].data, None], [1, 0], [32, 16], None, [True, False])
    x = gaussian(3, 128, device=device)
    torch.library.opcheck(torch.ops.kernel_routes.linear, (x, *described, 8, False))


X, WEIGHT = gaussian(2, 64), gaussian(16, 64)


@pytest.mark.parametrize(
    ("weights", "dtypes", "message"),
    [
        (WEIGHT, [torch.float32], "a list or a tuple"),
        ([WEIGHT], [], "1 weights and 0 output types"),
        ([WEIGHT], [torch.float16], "must be float32 or torch.bfloat16"),
        ([WEIGHT.half()], [torch.float32], "weight is torch.float16"),
        ([pack(WEIGHT.half())], [torch.float32], "packed from torch.float16"),
        ([pack(WEIGHT[:, :32])], [torch.float32], r"expected \[.*32\]"),
        ([None], [torch.float32], "not a NoneType"),
    ],
)
def test_bad_input_is_named(weights, dtypes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        aux_gemv(X, weights, dtypes)
