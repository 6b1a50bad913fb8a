"""Eager calls on a packed weight go round the op, and must not be told apart from it."""

import gc
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kernel_routes import tiles
from kernel_routes.ops import linear_cuda, pack, packed_gpu, packed_linear, packed_product, repack
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    relative_error,
    weight_with_escapes,
)

ROWS, COLUMNS = 36, 512


@pytest.fixture
def weight(device, emulate_on_the_cpu, monkeypatch):
    if device == "cpu":
        for module in (linear_cuda, packed_gpu):
            monkeypatch.setattr(module, "gpu", lambda _: tiles.TABLE[80].example)
    return weight_with_escapes(ROWS, COLUMNS, device=device)


def directly(x, packed, bias=None):
    return packed_product._by_prepared_launch(x, packed, bias, None, fp32=False)


def test_one_preparation_serves_new_inputs_biases_and_sizes(weight, device, monkeypatch):
    packed, prepared, prepare = pack(weight), [], packed_gpu.prepare
    monkeypatch.setattr(
        packed_gpu, "prepare", lambda x, *rest: prepared.append(len(x)) or prepare(x, *rest)
    )
    on_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    calls = []
    for seed, tokens in enumerate([3, 3, 5, 3] + [70, 128, 65, 129] * on_hopper):
        x = gaussian(tokens, COLUMNS, seed=seed, device=device)
        bias = gaussian(ROWS, seed=seed, device=device) if seed % 3 else None
        calls.append((directly(x, packed, bias), x, bias))
    assert prepared == [3, 5] + [70, 129] * on_hopper
    for out, x, bias in calls:
        assert relative_error(out, exact_linear(x, weight, bias)) < 2**-8
        if device == "cuda":
            arguments = x, packed.data, ROWS, COLUMNS, None, bias
            assert_same_bits(out, torch.ops.kernel_routes.packed_linear(*arguments))


def test_later_calls_are_checked_as_the_first_was(weight, device):
    packed, x = pack(weight), gaussian(2, COLUMNS, device=device)
    assert directly(x, packed) is not None
    with pytest.raises(ValueError, match=r"expected \[2, 512\]"):
        directly(x[:, :64].contiguous(), packed)
    with pytest.raises(ValueError, match=r"bias has shape \[8\]"):
        directly(x, packed, gaussian(8, device=device))
    for unusual in (inside_nans(x, 1, 0), x[None], x[:0], x.clone().requires_grad_()):
        assert directly(unusual, packed) is None


def test_an_original_whose_storage_moved_is_read_where_it_now_is(weight, device):
    packed, x = pack(weight, keep_original=True), gaussian(2, COLUMNS, device=device)
    directly(x, packed)
    old = weight.untyped_storage()
    packed.original.set_(weight.tril())
    old.fill_(255)
    assert not repack(packed, packed.original)
    assert relative_error(directly(x, packed), exact_linear(x, packed.original)) < 2**-8


def test_a_preparation_does_not_keep_the_weight_alive(weight, device):
    packed = pack(weight)
    directly(gaussian(2, COLUMNS, device=device), packed)
    data = weakref.ref(packed.data)
    del packed
    gc.collect()
    assert data() is None


def test_a_trace_still_holds_the_product(device):
    packed = pack(gaussian(ROWS, COLUMNS, device=device))
    first, second = (gaussian(2, COLUMNS, seed=seed, device=device) for seed in (1, 2))
    expected = packed_linear(second, packed)
    assert_same_bits(make_fx(lambda x: packed_linear(x, packed))(first)(second), expected)
