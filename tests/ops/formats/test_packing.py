"""The packing and lookup kernels, patches that grow, and weights that move or are saved."""

import copy
import dataclasses
import io

import pytest
import torch

from kernel_routes.formats.packed import PackedWeight
from kernel_routes.ops import (
    PatchOverflowError,
    deterministic_linear,
    pack,
    packed_linear,
    packing,
    repack,
    unpack,
)
from kernel_routes.ops.embedding import packed_embedding
from support.graphs import capture
from support.tensors import (
    assert_same_bits,
    exact_linear,
    gaussian,
    relative_error,
    weight_with_escapes,
)
from support.updates import EDITS, edited


@pytest.fixture(params=[False, True], ids=["as it comes", "by kernels"])
def either_path(request, device):
    if request.param:
        request.getfixturevalue("emulate_on_the_cpu")


def grown(device, shape=(48, 256)):
    weight = gaussian(*shape, scale=0.02, device=device)
    packed, pruned = pack(weight), edited(weight, "pruned 2:4")
    assert repack(packed, pruned, grow=True)
    return packed, pruned


@pytest.mark.usefixtures("emulate_on_the_cpu")
@pytest.mark.parametrize("shape", [(256, 256), (33, 1001), (3, 21, 70), (1, 1)], ids=str)
def test_the_kernel_writes_the_formats_bytes(shape, device):
    weight = weight_with_escapes(torch.Size(shape[:-1]).numel(), shape[-1], device=device).view(
        shape
    )
    if shape == (256, 256):
        weight = torch.arange(2**16, device=device).short().view(torch.bfloat16).view(shape)
    found, survey = pack(weight), PackedWeight.survey(weight)
    expected = packing.allocate(PackedWeight, weight, survey, keep_original=False)
    expected.encode(weight, survey)
    assert torch.equal(found.data[128:], expected.data[128:])
    assert_same_bits(unpack(found), weight)


@pytest.mark.usefixtures("either_path")
def test_patches_grow_on_request_and_shrink_again(device):
    packed, pruned = grown(device)
    assert 8 * (packed.nbytes + packed.extra_nbytes) / pruned.numel() < 16.3
    for x in gaussian(40, 256, device=device).split([3, 37]):
        assert_same_bits(deterministic_linear(x, packed), deterministic_linear(x, pruned))
    dense = gaussian(48, 256, device=device)
    assert repack(packed, dense, grow=True)
    assert packed.extra_nbytes == 0
    with pytest.raises(PatchOverflowError):
        repack(packed, pruned)
    assert_same_bits(unpack(packed), dense)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 200, 6000])
def test_a_graph_follows_patches_that_move(tokens):
    weight, x = (
        gaussian(2048, 4096, scale=0.02, device="cuda"),
        gaussian(tokens, 4096, device="cuda"),
    )
    packed = pack(weight)
    replay = capture(lambda: packed_linear(x, packed))
    for new in (*(edited(weight, kind) for kind in EDITS), weight):
        assert repack(packed, new, grow=True)
        assert_same_bits(replay(), packed_linear(x, pack(new)))


@pytest.mark.usefixtures("emulate_on_the_cpu")
def test_a_bare_copy_of_a_grown_buffer_is_never_followed(device):
    packed, _ = grown(device)
    bare = dataclasses.replace(packed, data=packed.data.clone())
    assert packed_linear(gaussian(2, 256, device=device), bare).isnan().all()
    with pytest.raises(ValueError, match="bare copy"):
        unpack(bare)


@pytest.mark.parametrize("has_grown", [False, True])
def test_a_weight_is_saved_loaded_copied_and_moved(has_grown, device):
    packed, weight = grown(device)
    packed, file = packed if has_grown else pack(weight, keep_original=True), io.BytesIO()
    torch.save(packed, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for other in (loaded, copy.deepcopy(packed), packed.to("cpu").to(device)):
        assert_same_bits(unpack(other), weight)
    assert packed.to("meta").device.type == "meta"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_write_to_a_kept_unpacked_weight_reaches_every_batch_size(compiled, device):
    weight, x = gaussian(32, 256, device=device), gaussian(100, 256, device=device)
    packed = pack(weight, keep_original=True)
    multiply = torch.compile(packed_linear, backend="aot_eager") if compiled else packed_linear
    for tokens in (1, 100, 1):
        weight.mul_(2)
        assert (
            relative_error(multiply(x[:tokens], packed), exact_linear(x[:tokens], weight)) < 2**-8
        )
    assert_same_bits(unpack(packed), weight.clone())


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_rows_are_looked_up_bit_for_bit(dtype, device):
    weight, ids = (
        weight_with_escapes(37, 200, device=device),
        torch.arange(36, -1, -1).to(device, dtype),
    )
    for packed, plain in ((pack(weight), weight), grown(device)):
        for some in (ids, ids[:36].view(6, 6).T, ids[:0]):
            assert_same_bits(packed_embedding(some, packed), plain[some])


@pytest.mark.usefixtures("emulate_on_the_cpu")
def test_the_kernel_reads_nothing_for_an_id_out_of_range(device):
    ids = torch.tensor([-1, 16, 2**40], device=device)
    assert packed_embedding(ids, pack(gaussian(16, 64, device=device))).isnan().all()
