"""Every block of the portable GEMM against the decode kernel: on a GPU, or emulated."""

import itertools

import pytest

from kernel_routes.cuda import device as devices
from kernel_routes.kernels.gemm.plain_gemm import Block, Schedule, prepare
from kernel_routes.tiles import Tile
from support import launches
from support.tensors import assert_same_bits, gaussian, inside_nans, poisoned

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("emulate_on_the_cpu")]
BLOCKS = [Block(128, 3, shares_top=True), Block(128, 3), Block(64, 3)]


def assert_bits_of_the_decode_kernel(x, weight, schedule, segments=8, bias=None, *, fp32=True):
    room = poisoned(x.new_empty(len(x) + 1, 0), len(weight), fp32)
    prepare(0, x, weight, room[:-1], segments, schedule)(x, weight, bias, room[:-1])
    tile = Tile(1, 32, 2, segments=segments)
    (expected,) = launches.decode(x.contiguous(), [weight.contiguous()], tile, bias, [0] * fp32)
    assert_same_bits(room[:-1], expected)
    assert room[-1].isnan().all()


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("transposed", list(itertools.product((False, True), repeat=2)), ids=str)
def test_every_block_and_layout_on_ragged_edges(block, transposed, device):
    """Segments of one step, of whole stages, and of more stages than the ring has and a part."""
    if block.shared_bytes > devices.gpu(0).shared_bytes:
        pytest.skip("this GPU has too little shared memory for the block")
    for tokens, rows, columns in ((136, 200, 8), (8, 136, 512), (72, 8, 1768)):
        operands = (gaussian(n, columns, seed=n, device=device) for n in (tokens, rows))
        x, weight = (
            inside_nans(each.T, 8, 8).T if flag else inside_nans(each, 8, 8)
            for each, flag in zip(operands, transposed, strict=True)
        )
        assert_bits_of_the_decode_kernel(x, weight, Schedule(block=block))


@pytest.mark.parametrize("transposed", list(itertools.product((False, True), repeat=2)), ids=str)
@pytest.mark.parametrize("splits", [1, 4])
def test_unaligned_views(transposed, splits, device):
    operands = (gaussian(n, 601, seed=n, device=device) for n in (131, 67))
    x, weight = (
        inside_nans(each.T, 1, 2).T if flag else inside_nans(each, 1, 2)
        for each, flag in zip(operands, transposed, strict=True)
    )
    assert_bits_of_the_decode_kernel(x, weight, Schedule(splits), fp32=False)


@pytest.mark.parametrize("fp32", [False, True])
@pytest.mark.parametrize(("tokens", "rows"), [(128 * 17 + 1, 132), (3, 131), (40, 2)])
def test_bands_of_blocks_and_outputs_of_any_width(tokens, rows, fp32, device):
    x, weight = gaussian(tokens, 24, device=device), gaussian(rows, 24, seed=1, device=device)
    bias = gaussian(rows, device=device)
    assert_bits_of_the_decode_kernel(x, weight, Schedule(), 1, bias, fp32=fp32)
