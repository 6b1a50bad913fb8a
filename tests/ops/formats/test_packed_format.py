import pytest
import torch

from kernel_routes.ops import PatchOverflowError, UnfitWeightError, pack, repack, unpack
from support.tensors import assert_same_bits, gaussian, weight_with_escapes


def all_patterns(device):
    return torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16)


@pytest.mark.parametrize("scale", [2.0**-126, 2.0**-30, 0.02, 2.0**124])
def test_every_bit_pattern_comes_back_under_any_base(scale, device):
    weight = gaussian(512, 512, scale=scale, device=device)
    weight.view(-1)[::4] = all_patterns(device)
    assert_same_bits(unpack(pack(weight)), weight)


@pytest.mark.parametrize("shape", [(1, 1), (1, 65), (17, 1), (15, 63), (33, 1001), (2100, 4100)])
def test_ragged_shapes_come_back(shape, device):
    weight = weight_with_escapes(*shape, device=device)
    assert_same_bits(unpack(pack(weight)), weight)


@pytest.mark.parametrize("value", [0.0, -0.0, float("nan"), float("-inf")])
def test_constant_tensors_come_back(value, device):
    weight = torch.full((32, 128), value, dtype=torch.bfloat16, device=device)
    assert_same_bits(unpack(pack(weight)), weight)


def test_fp16_packs_if_it_was_cast_from_bf16(device):
    patterns = all_patterns(device)
    weight = patterns.where(~patterns.isnan(), 0).half().view(256, 256)
    assert_same_bits(unpack(pack(weight)), weight)
    trained = gaussian(1024, 2048, scale=0.02, device=device).half()
    assert 8 * pack(trained).nbytes / trained.numel() <= 12.2
    with pytest.raises(UnfitWeightError, match="not cast from BF16"):
        pack(gaussian(16, 64, dtype=torch.float16, device=device))


def test_views_and_parameters_pack(device):
    weight = gaussian(128, 192, device=device)
    for view in (weight.T, weight[1:17, 3:67], weight.view(-1)[1:1025].view(16, 64), weight[::2]):
        assert_same_bits(unpack(pack(view)), view)
    assert_same_bits(unpack(pack(torch.nn.Parameter(weight))), weight)


def test_gaussian_weights_take_at_most_12_2_bits(device):
    weight = gaussian(1024, 2048, scale=0.02, device=device)
    assert 12 < 8 * pack(weight).nbytes / weight.numel() <= 12.2


def test_dummy_weights_leave_room_for_real_ones(device):
    dummy = torch.empty(512, 1024, device=device).uniform_(-1e-3, 1e-3).bfloat16()
    packed, real = pack(dummy), gaussian(512, 1024, scale=0.3, device=device)
    real[7] = 0
    address = packed.data.data_ptr()
    assert repack(packed, real)
    assert packed.data.data_ptr() == address
    assert_same_bits(unpack(packed), real)


def test_with_no_unpacked_weight_an_overflow_raises_and_writes_nothing(device):
    weight = gaussian(64, 256, device=device)
    packed = pack(weight)
    with pytest.raises(PatchOverflowError, match="room for"):
        repack(
            packed, torch.zeros_like(weight).index_copy(0, torch.arange(4).to(device), weight[:4])
        )
    assert_same_bits(unpack(packed), weight)


def test_with_an_unpacked_weight_an_overflow_reads_the_new_values(device):
    packed = pack(gaussian(64, 256, device=device), keep_original=True)
    new = gaussian(64, 256, seed=1, device=device)
    new[8:] = 0
    assert not repack(packed, new)
    assert_same_bits(unpack(packed), new)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="float32"):
        pack(torch.zeros(4, 4))
    for shape in ((4,), (0, 4), (2, 2, 2, 2)):
        with pytest.raises(ValueError, match="non-empty matrix"):
            pack(gaussian(*shape))
    with pytest.raises(ValueError, match=r"\[8, 4\]"):
        repack(pack(gaussian(4, 8)), gaussian(8, 4))
    with pytest.raises(TypeError, match="not a list"):
        pack([[1.0]])
    for misuse in (unpack, lambda weight: repack(weight, weight)):
        with pytest.raises(TypeError, match=r"must come from pack\(\)"):
            misuse(gaussian(4, 8))


@pytest.mark.gpu
def test_temporary_memory_does_not_grow_with_the_weight():
    weight = torch.randn(65536, 4096, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    packed = pack(weight)
    assert torch.cuda.max_memory_allocated() - before - packed.nbytes < 128 * 2**20
