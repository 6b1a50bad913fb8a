"""The CUDA kernel's tiles, variants and paths: on the GPU, and through the emulator on the CPU."""

import pytest
import torch

from kernel_routes.cuda import device as devices
from kernel_routes.ops import pack, pack_fp13, repack, unpack
from kernel_routes.tiles import Tile
from support.launches import decode
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    inside_nans,
    relative_error,
    weight_with_escapes,
)

pytestmark = pytest.mark.usefixtures("emulate_on_the_cpu")
TILES = [Tile(1, 8, 4), Tile(2, 16, 2), Tile(3, 32, 2)]
VARIANTS = {80: Tile(1, 16, 2), 75: Tile(1, 16, 1, 75), 70: Tile(1, 16, 1, 70)}
EVERY_VARIANT = pytest.mark.parametrize(
    "tile", VARIANTS.values(), ids=map("sm_{}".format, VARIANTS)
)
BOTH_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def launch(x, weights, tile, bias=None, fp32=()):
    if tile.shared_bytes > devices.gpu(0).shared_bytes:
        pytest.skip("the tile does not fit this GPU")
    return decode(x, weights, tile, bias, fp32)


def run(x, weight, tile=TILES[0], bias=None):
    return launch(x, [weight], tile, bias)[0]


def run_three(x, weights, tile):
    return launch(x, weights, tile, fp32=(0, 1))


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(19, 50, 576), (2, 17, 17008), (1, 3, 24)])
def test_tiles_and_formats_agree_to_the_bit(tokens, rows, columns, device):
    weight, bias = weight_with_escapes(rows, columns, device=device), gaussian(rows, device=device)
    x, packed = gaussian(tokens, columns, seed=1, device=device), pack(weight)
    expected = run(x, weight, bias=bias)
    assert relative_error(expected, exact_linear(x, weight, bias)) < 2**-8
    for tile in TILES:
        assert_same_bits(run(x, packed, tile, bias), expected)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)], ids=str
)
@EVERY_VARIANT
def test_three_weights_in_each_format_and_variant(tile, dtype, device):
    weights = [weight_with_escapes(rows, 1096, rows, device).to(dtype) for rows in (40, 16, 7)]
    x = gaussian(11, 1096, device=device, dtype=dtype)
    lossy = [pack_fp13(weight) for weight in weights]
    for stored in ([pack(weights[0]), weights[1], pack(weights[2])], lossy):
        plain = [w if isinstance(w, torch.Tensor) else unpack(w) for w in stored]
        outputs = zip(run_three(x, stored, tile), run_three(x, plain, tile), plain, strict=True)
        for out, expected, weight in outputs:
            assert_same_bits(out, expected)
            exact = exact_linear(x, weight)
            assert relative_error(out, exact) < 1e-6 + 1.1 * relative_error(exact.to(out), exact)


@BOTH_DTYPES
@EVERY_VARIANT
@pytest.mark.parametrize("store", [pack, pack_fp13])
def test_every_value_is_decoded_as_the_format_says(store, tile, dtype, device):
    patterns = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).to(dtype)
    values = patterns[(patterns.abs() >= 2**-25) & (patterns.abs() <= 65280)].float().unique()
    weight = torch.cat((values, values[: -len(values) % 64])).view(-1, 64).to(device, dtype)
    stored, x = store(weight), torch.eye(64, dtype=dtype, device=device)
    expected = unpack(stored).T.float() + 0.0  # A sum that starts at +0 loses -0.
    assert_same_bits(run_three(x, [stored] * 3, tile)[0], expected)


def test_fetching_plain_weights_early_changes_no_bit(device):
    weights = [weight_with_escapes(rows, 2632, rows, device) for rows in (40, 16, 7)]
    x, early = gaussian(7, 2632, device=device), Tile(2, 8, 4, early=True)
    for pair in zip(run_three(x, weights, early), run_three(x, weights, TILES[0]), strict=True):
        assert_same_bits(*pair)


def test_unaligned_views_agree_to_the_bit(device):
    weight, x = weight_with_escapes(20, 200, device=device), gaussian(3, 200, device=device)
    assert_same_bits(run(inside_nans(x, 1, 2), inside_nans(weight, 3, 0)), run(x, weight))


def test_an_overflow_sends_the_kernel_to_the_unpacked_weight(device):
    weight, x = gaussian(32, 1024, device=device), gaussian(4, 1024, seed=1, device=device)
    packed = pack(weight, keep_original=True)
    weight[:, ::2] = 0
    assert not repack(packed, weight)
    assert_same_bits(run(x, packed), run(x, weight))


def test_a_wiped_buffer_is_read_within_its_bounds(device):
    packed, x = pack(gaussian(16, 512, device=device)), gaussian(1, 512, device=device)
    for byte, is_right in ((0x41, lambda out: out == 0), (0, torch.isnan)):
        packed.data[16 if byte else 0 :] = byte  # With a header that says all is well, and without.
        if device == "cuda":
            torch.cuda.synchronize()
        assert is_right(run(torch.zeros_like(x), packed)).all()
