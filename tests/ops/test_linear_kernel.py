"""The CUDA kernel's tiles and paths: on the GPU, and through the emulator on the CPU."""

import shutil

import pytest
import torch

from kernel_routes.ops import linear_cuda, pack, repack
from kernel_routes.ops.tiles import Tile
from support import emulator
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    relative_error,
    weight_with_escapes,
)

TILES = [Tile(1, 8, 4), Tile(2, 16, 2), Tile(3, 32, 2)]


@pytest.fixture(autouse=True)
def emulate_on_the_cpu(device, monkeypatch):
    if device == "cpu":
        if not shutil.which("g++"):
            pytest.skip("the emulator needs g++")
        monkeypatch.setattr(linear_cuda, "load_kernel", emulator.load_kernel)


def run(x, plain, packed, rows, tile, bias=None):
    if x.is_cuda and tile.shared_bytes > linear_cuda.gpu(x.get_device()).shared_bytes:
        pytest.skip("the tile does not fit this GPU")
    out = x.new_full((len(x), rows), float("nan"))
    linear_cuda.launch(out, x, plain, packed and packed.data, bias, tile)
    return out


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(19, 50, 576), (2, 17, 17008), (1, 3, 24)])
def test_tiles_and_formats_agree_to_the_bit(tokens, rows, columns, device):
    weight, bias = weight_with_escapes(rows, columns, device=device), gaussian(rows, device=device)
    x, packed = gaussian(tokens, columns, seed=1, device=device), pack(weight)
    expected = run(x, weight, None, rows, TILES[0], bias)
    assert relative_error(expected, exact_linear(x, weight, bias)) < 2**-8
    for tile in TILES:
        assert_same_bits(run(x, None, packed, rows, tile, bias), expected)


def test_unaligned_views_agree_to_the_bit(device):
    weight, x = weight_with_escapes(20, 200, device=device), gaussian(3, 200, device=device)
    expected = run(x, weight, None, 20, TILES[0])
    x_view, weight_view = inside_nans(x, 1, 2), inside_nans(weight, 3, 0)
    assert_same_bits(run(x_view, weight_view, None, 20, TILES[0]), expected)


def test_an_overflow_sends_the_kernel_to_the_original(device):
    weight, x = gaussian(32, 1024, device=device), gaussian(4, 1024, seed=1, device=device)
    packed = pack(weight, keep_original=True)
    weight[:, ::2] = 0
    assert not repack(packed, weight)
    assert_same_bits(run(x, weight, packed, 32, TILES[0]), run(x, weight, None, 32, TILES[0]))


def test_a_wiped_buffer_is_read_within_its_bounds(device):
    weight, x = gaussian(16, 512, device=device), gaussian(1, 512, device=device)
    packed = pack(weight)
    packed.data.fill_(0x41)
    if device == "cuda":
        torch.cuda.synchronize()
    assert run(torch.zeros_like(x), weight, packed, 16, TILES[0]).eq(0).all()
