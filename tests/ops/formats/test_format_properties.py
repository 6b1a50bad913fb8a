"""What holds for any matrix in either format, over seeded random shapes and values."""

import random

import pytest

torch = pytest.importorskip("torch")

from kernel_routes import ops
from support.tensors import assert_same_bits

SEEDS = pytest.mark.parametrize("seed", range(24))


def matrices(seed, device, *, any_bits):
    """Two of one ragged shape: each of its own scale, with its own share of odd values."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = draw.randint(1, 70), draw.choice([draw.randint(1, 300), 64 * draw.randint(1, 4)])
    for _ in range(2):
        exponent = draw.randint(-130, 120) if any_bits else draw.randint(-22, 8)
        usual = (torch.randn(shape, generator=generator) * 2.0**exponent).bfloat16()
        odd = torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16)
        odd = odd.view(torch.bfloat16) if any_bits else usual * (odd % 2) * 2**-20
        is_odd = torch.rand(shape, generator=generator) < draw.choice([0, 0.001, 0.05, 1])
        bits = torch.where(is_odd, odd.view(torch.int16), usual.view(torch.int16))
        yield bits.view(torch.bfloat16).to(device)


@SEEDS
def test_an_update_takes_whole_or_leaves_the_old_values_whole(seed, device):
    old, new = matrices(seed, device, any_bits=True)
    packed = ops.pack(old)
    assert_same_bits(ops.unpack(packed), old)
    address, expected = packed.data.data_ptr(), new
    try:
        ops.repack(packed, new)
    except ops.PatchOverflowError:
        expected = old
        assert ops.pack(new).nbytes > packed.nbytes
    assert_same_bits(ops.unpack(packed), expected)
    assert packed.data.data_ptr() == address


@SEEDS
def test_a_format_changes_no_bit_of_a_gemm(seed, device):
    weight, _ = matrices(seed, device, any_bits=False)
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1 + seed % 16, weight.shape[1], generator=generator).bfloat16().to(device)
    fp13 = ops.pack_fp13(weight)
    for stored, plain in ((ops.pack(weight), weight), (fp13, ops.unpack(fp13))):
        assert_same_bits(*ops.aux_gemv(x, [stored, plain], [torch.float32] * 2))


@SEEDS
def test_fp13_keeps_its_bound_and_is_exact_in_its_range(seed, device):
    weight, _ = matrices(seed, device, any_bits=False)
    found, is_in_range = ops.unpack(ops.pack_fp13(weight)), weight.abs() >= 2**-14
    assert (found.double() - weight.double()).abs().max() <= 4.5e-7
    assert_same_bits(found[is_in_range], weight[is_in_range])
