"""Packed weights past the decode kernel: decoded in registers on Hopper, or unpacked."""

import dataclasses

import pytest
import torch

from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.formats import unpack
from kernel_routes.kernels.gemm import heuristics, sm90_packed_gemm, sm90_schedules
from kernel_routes.ops import (
    deterministic_linear,
    pack,
    packed_linear,
    repack,
)
from support.graphs import capture
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    poisoned,
    relative_error,
    weight_with_escapes,
)

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def operands(tokens, rows, columns, device, dtype=torch.bfloat16):
    x, bias = gaussian(tokens, columns, seed=1, dtype=dtype), gaussian(rows, seed=2, dtype=dtype)
    return (
        x.to(device),
        weight_with_escapes(rows, columns, device=device).to(dtype),
        bias.to(device),
    )


def launch(x, packed, bias, schedule):
    out = poisoned(x, packed.shape[0])
    sm90_packed_gemm.prepare(0, x, packed, out, schedule)(x, packed, bias, out)
    return out


def unpack_rows(packed, begin, end):
    return unpack.prepare(0, packed, (end - begin, packed.shape[1]), begin)(packed)


def assert_rounded_once(out, exact):
    assert relative_error(out, exact) <= 1.05 * relative_error(exact.to(out.dtype), exact)


@pytest.mark.usefixtures("emulate_on_the_cpu")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_unpack_kernel_gives_every_bit_back(dtype, device):
    weight = weight_with_escapes(53, 601, device=device).to(dtype)
    packed = pack(weight)
    for begin, end in ((0, 53), (16, 40)):
        assert_same_bits(unpack_rows(packed, begin, end), weight[begin:end])
    packed.data[:4] = 0  # As an interrupted write leaves it.
    assert unpack_rows(packed, 0, 53).isnan().all()


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs sm_90")
@pytest.mark.parametrize(
    "schedule", sm90_schedules.candidates(None), ids=lambda s: "x".join(map(str, s))
)
def test_every_schedule_on_ragged_sizes_and_on_more_tiles_than_blocks(schedule):
    for sizes in ((301, 204, 1096), (700, 8452, 72), (33, 4, 4160)):
        x, weight, bias = operands(*sizes, "cuda")
        out = launch(inside_nans(x, 8, 8), pack(weight), bias, schedule)
        assert_rounded_once(out, exact_linear(x, weight, bias))


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs sm_90")
@pytest.mark.parametrize(
    "schedule",
    sm90_schedules.candidates(8) + sm90_schedules.decode_candidates(8),
    ids=lambda s: "x".join(map(str, s)),
)
def test_splits_join_in_the_order_of_the_tree(schedule):
    x, weight, bias = operands(150, 2500, 5120, "cuda")
    out = launch(x, pack(weight), bias, schedule)
    assert_same_bits(out, deterministic_linear(x, weight, bias))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(200, 1024), (77, 1001), (260, 640)], ids=str)
def test_deterministic_bits_are_the_same_from_a_packed_weight(sizes, dtype, device, monkeypatch):
    monkeypatch.setattr(heuristics, "_SCRATCH_BYTES", 300_000)
    x, weight, bias = operands(900 if device == "cuda" else 40, *sizes, device, dtype)
    packed, expected = pack(weight), deterministic_linear(x, weight, bias)
    for tokens in (1, 32, 33, 130, 600, 900):
        assert_same_bits(deterministic_linear(x[:tokens], packed, bias), expected[:tokens])
        for view in (x[:tokens], inside_nans(x[:tokens], 1, 0)):
            exact = exact_linear(view, weight, bias)
            assert relative_error(packed_linear(view, packed, bias), exact) < torch.finfo(dtype).eps


@pytest.mark.parametrize("shards", [1, 2, 8])
def test_a_packed_shard_gives_the_same_partial_sums(shards, device):
    x, weight, _ = operands(400 if device == "cuda" else 3, 512, 4096 // shards, device)
    expected = deterministic_linear(x, weight, shards=shards)
    for tokens in (2, 64, 400):
        found = deterministic_linear(x[:tokens], pack(weight), shards=shards)
        assert_same_bits(found, expected[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 1024])
def test_a_graph_follows_inputs_and_updates(tokens):
    x, weight, _ = operands(tokens, 4096, 4096, "cuda")
    packed = pack(weight)
    replay = capture(lambda: packed_linear(packed_linear(x, packed), packed))
    for turn in range(32):
        x.normal_()
        if turn % 8 == 0:
            repack(packed, weight.normal_(std=0.02 * 3 ** (turn // 8)))
        hidden = packed_linear(x, packed)
        assert_rounded_once(replay(), exact_linear(hidden, weight))


@pytest.mark.gpu
def test_an_outdated_weight_gives_the_unpacked_one_or_nan():
    x, weight, _ = operands(100, 256, 512, "cuda")
    packed = pack(weight, keep_original=True)
    assert not repack(packed, weight.tril())
    assert relative_error(packed_linear(x, packed), exact_linear(x, weight)) < 2**-8
    assert packed_linear(x, dataclasses.replace(packed, original=None)).isnan().all()
