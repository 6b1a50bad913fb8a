import struct

import pytest
import torch

from kernel_routes.ops import UnfitWeightError, pack_fp13, repack, unpack
from support.tensors import assert_same_bits, gaussian


def top_13_bits(value):
    (bits,) = struct.unpack("<H", struct.pack("<e", value))
    return struct.unpack("<e", struct.pack("<H", bits & 0xFFF8))[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_accepted_value_against_the_definition(dtype, device):
    patterns = torch.arange(2**16).to(torch.int16)
    values = patterns.view(dtype)
    normal = values.abs() >= 2**-14
    accepted = (values.abs() <= 65280) & ~(normal & (patterns & 7 != 0) & (dtype == torch.float16))
    weight = values.where(accepted, 0).view(256, 256)
    out = unpack(pack_fp13(weight.to(device))).cpu()
    expected = torch.tensor([top_13_bits(value) for value in weight.flatten().tolist()])
    assert_same_bits(out, expected.view(256, 256).to(dtype))
    error = (out.double() - weight.double()).abs().flatten()
    assert error[normal].max() == 0
    assert 4e-7 < error.max() <= 4.5e-7


def test_it_takes_13_bits_a_weight():
    assert 13 <= 8 * pack_fp13(gaussian(512, 1024)).nbytes / (512 * 1024) < 13.01


@pytest.mark.parametrize(
    ("dtype", "value", "reason"),
    [
        (torch.float16, float("inf"), "infinity"),
        (torch.bfloat16, float("nan"), "NaN"),
        (torch.bfloat16, 65536.0, "above 65280"),
        (torch.float16, 1 + 2**-10, "would lose a bit"),
    ],
)
def test_what_it_cannot_hold_is_refused_and_nothing_is_lost(dtype, value, reason, device):
    weight = gaussian(33, 100, device=device).to(dtype)
    alone, kept = pack_fp13(weight), pack_fp13(weight.clone(), keep_original=True)
    before = unpack(alone)
    weight[32, 99] = value
    for attempt in (pack_fp13, lambda new: repack(alone, new)):
        with pytest.raises(UnfitWeightError, match=reason):
            attempt(weight)
    assert_same_bits(unpack(alone), before)
    assert not repack(kept, weight)
    assert_same_bits(unpack(kept), weight)
