"""The gated residual's kernels: on the GPU, and through the emulator on the CPU."""

import pytest
import torch

from kernel_routes.kernels.gemm import gated_gemm
from kernel_routes.tiles import Tile
from support.gated import exact_down, exact_mix, weights_for
from support.tensors import assert_same_bits, inside_nans, relative_error

pytestmark = pytest.mark.usefixtures("emulate_on_the_cpu")
HIDDEN, STREAMS, RANK = 216, 3, 24  # Segments of two steps, and the last eleven empty.


def down(xn, weight, tile):
    outputs = [xn.new_full((len(xn), width), float("nan")) for width in (RANK, STREAMS)]
    gated_gemm.prepare_down(0, tile, STREAMS, True, weight, xn, *outputs)(weight, xn, *outputs)
    return torch.cat(outputs, 1)


def mix(lowrank, xn, weight, tile):
    out = xn.new_full((len(xn), len(weight) // STREAMS), float("nan"))
    gated_gemm.prepare_mix(0, tile, False, weight, lowrank, xn, out)(weight, lowrank, xn, out)
    return out


def test_down_has_the_same_bits_however_its_blocks_meet(device):
    xn, weight, _ = weights_for(11, HIDDEN, STREAMS, RANK, device)
    counted = Tile(1, 8, 1, segments=4)
    expected = down(xn, weight, counted)
    exact = torch.cat(exact_down(xn, weight, STREAMS, RANK, True), 1)
    assert relative_error(expected, exact) < 2**-8
    others = [counted, Tile(2, 16, 3, segments=4), None]  # Counters are used again; large-batch.
    if device == "cpu" or torch.cuda.get_device_capability()[0] >= 9:
        others.append(Tile(1, 16, 2, segments=4, early=True, cluster=8))
    for tile in others:
        gated_gemm._counters._next = 0
        assert_same_bits(down(xn, weight, tile), expected)
    assert_same_bits(down(inside_nans(xn, 1, 0), inside_nans(weight, 3, 2), counted), expected)


def test_mix_has_the_same_bits_on_every_tile(device):
    xn, _, weight = weights_for(11, 40, STREAMS, 72, device)
    lowrank, first = xn[:, :72].flip(0), Tile(1, 8, 1, segments=STREAMS)
    expected = mix(lowrank, xn, weight, first)
    assert relative_error(expected, exact_mix(lowrank, xn, weight, STREAMS, False)) < 2**-8
    for tile in (Tile(2, 16, 2, segments=STREAMS, early=True), None):
        assert_same_bits(mix(lowrank, xn, weight, tile), expected)
    views = (inside_nans(tensor, 1, 2) for tensor in (lowrank, xn, weight))
    assert_same_bits(mix(*views, first), expected)


@pytest.mark.parametrize("variant", [70, 75])
def test_the_older_variants_in_fp16(variant, device):
    xn, weight, up = weights_for(3, 40, STREAMS, RANK, device, torch.float16)
    lowrank = down(xn, weight, Tile(1, 8, 1, variant, segments=4))[:, :RANK].contiguous()
    assert relative_error(lowrank, exact_down(xn, weight, STREAMS, RANK, True)[0]) < 2**-11
    out = mix(lowrank, xn, up, Tile(1, 8, 1, variant, segments=STREAMS))
    assert relative_error(out, exact_mix(lowrank, xn, up, STREAMS, False)) < 2**-11
