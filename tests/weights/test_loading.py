"""Weights that are packed as they are loaded, on plain torch layers."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.formats import tiling
from kernel_routes.layers.linear.layer import try_linear
from kernel_routes.ops import packed_linear, packing, plain_linear, unpack
from kernel_routes.weights import freed_tensor, loading, values
from kernel_routes.weights.values import State
from support.packed_route import X, attach, blank_layer, new_weight
from support.tensors import assert_same_bits, gaussian


def packed_of(layer):
    return freed_tensor.values_of(layer.weight).buffer.stored


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("shape", [(192, 256), (3, 64, 256)], ids=str)
def test_parts_arrive_in_any_order_with_no_more_than_two_weights_unpacked(shape, threads, device):
    layers = [blank_layer(shape, device) for _ in range(5)]
    expected = [gaussian(*shape, scale=0.02, seed=i, device=device) for i in range(5)]
    writes = [(i, part) for i in range(5) for part in range(3)]
    random.Random(0).shuffle(writes)

    def write(i, part):
        layers[i].weight.data.chunk(3)[part].copy_(expected[i].chunk(3)[part])
        held = [freed_tensor.values_of(layer.weight) for layer in layers]
        assert threads > 1 or sum(each.state is State.OPEN for each in held) <= 2
        assert (
            sum(each.buffer.stored.extra_nbytes for each in held) == 0
        )  # No room went to blank rows.

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, *zip(*writes, strict=True)))
    values.flush_all()
    for layer, weight in zip(layers, expected, strict=True):
        assert_same_bits(unpack(packed_of(layer)), weight)


def test_rows_that_never_arrive_are_zeros():
    layers, expected = [blank_layer() for _ in range(4)], new_weight()
    expected[40:] = 0
    for layer in layers[1:]:
        layer.weight.data[:40].copy_(expected[:40])
    assert_same_bits(layers[1].weight.clone(), expected)
    assert attach(*layers).report().kept == {}
    assert_same_bits(unpack(packed_of(layers[0])), torch.zeros_like(expected))
    for layer in layers[1:]:
        assert_same_bits(unpack(packed_of(layer)), expected)


def test_a_weight_that_the_loader_needs_whole_becomes_ordinary_again():
    reshaped, viewed, addressed, unallocated = (
        *(blank_layer() for _ in "abc"),
        blank_layer(preallocates=False),
    )
    for layer in (reshaped, viewed, addressed, unallocated):
        layer.weight.output_dim = 0
        layer.weight.data.copy_(new_weight())
    reshaped.weight.data = reshaped.weight.data.unsqueeze(1)
    view, address = viewed.weight.T[3:], addressed.weight.data_ptr()
    route = attach(viewed)
    loading.restore_unless(torch.nn.ModuleList([addressed, unallocated]), lambda each: False)
    for layer in (reshaped, addressed, unallocated):
        assert (type(layer.weight), layer.weight.output_dim) == (torch.nn.Parameter, 0)
        assert_same_bits(layer.weight.data.view(64, 256), new_weight())
    assert (type(view), addressed.weight.data_ptr()) == (torch.Tensor, address)
    assert view.data_ptr() == viewed.weight.data_ptr() + 6
    assert list(route.report().declined.values()) == ["another tensor shares its storage"]


@pytest.mark.gpu
@pytest.mark.parametrize("inference", [False, True])
def test_a_tensor_of_many_chunks_arrives_whole_on_a_side_stream(inference):
    layer, weight = blank_layer((9001, 4104), "cuda"), gaussian(9001, 4104, scale=0.02)
    with torch.inference_mode(inference), torch.cuda.stream(torch.cuda.Stream()):
        source = weight.clone()
        layer.weight.data[1:].copy_(source[1:], non_blocking=True)
        layer.weight.data[:1].copy_(source[:1])
        source.zero_()
        values.flush_all()
    assert_same_bits(layer.weight.cpu(), weight)


@pytest.fixture
def large(monkeypatch):
    """Small weights count as a head would, and take several bands."""
    monkeypatch.setattr(values, "_LARGE_BYTES", 0)
    for name in ("_CPU_BAND_WEIGHTS", "_GPU_BAND_WEIGHTS"):
        monkeypatch.setattr(tiling, name, 48 * 200)


def load_vocabulary(layer, weight):
    layer.weight[: len(weight)].data.copy_(weight)
    layer.weight[len(weight) :].data.fill_(0)


@pytest.mark.parametrize("vocabulary", [200, 193])
def test_a_head_is_loaded_and_updated_with_no_unpacked_copy(vocabulary, large, device):
    layer = blank_layer((200, 200), device)
    for kind in (torch.clone, torch.tril, torch.Tensor.float):  # Zeros make the patches grow.
        weight = kind(gaussian(vocabulary, 200, scale=0.02))
        load_vocabulary(layer, weight)
        assert freed_tensor.values_of(layer.weight).state is State.PACKED
        assert (packed_of(layer).extra_nbytes > 0) == (kind is torch.tril) or vocabulary < 200
        expected = torch.nn.functional.pad(weight.bfloat16(), (0, 0, 0, 200 - vocabulary))
        assert_same_bits(unpack(packed_of(layer)).cpu(), expected)
        x = gaussian(2, 200, device=device)
        assert_same_bits(packed_linear(x, packed_of(layer)), plain_linear(x, expected.to(device)))


def test_other_writes_to_a_head_keep_the_rest_of_it(large):
    writes = (
        lambda w: w[:197].copy_(gaussian(197, 200, seed=1)),
        lambda w: w[3:].copy_(gaussian(197, 200, seed=2)),
        lambda w: w[:, :199].copy_(gaussian(200, 199, seed=3)),
        lambda w: w.T.copy_(gaussian(200, 200, seed=4)),
        lambda w: w.copy_(gaussian(1, 200, seed=5)),
        lambda w: w[190:].fill_(0),
    )
    layer, expected = blank_layer((200, 200)), gaussian(200, 200, scale=0.02)
    load_vocabulary(layer, expected)
    for write in writes:
        write(layer.weight.data), write(expected), values.flush_all()
        assert_same_bits(unpack(packed_of(layer)), expected)


def test_a_head_that_finds_no_memory_is_lost_until_it_is_written_again(large, monkeypatch):
    layer, weight = blank_layer((200, 200)), gaussian(193, 200, scale=0.02)
    with monkeypatch.context() as patched:
        patched.setattr(torch, "cat", Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError, match="no memory to update"):
            load_vocabulary(layer, weight)
    assert freed_tensor.values_of(layer.weight).rows.lost
    load_vocabulary(layer, weight)
    assert not freed_tensor.values_of(layer.weight).rows.lost
    assert_same_bits(unpack(packed_of(layer))[:193], weight)


@pytest.mark.parametrize("byte", [0, 0x41])
def test_after_a_sleep_with_no_backup_it_is_zeros_and_takes_an_update(byte, device):
    layer, x = blank_layer(device=device), X.to(device)
    layer.weight.data.copy_(new_weight().tril())
    route = attach(layer, can_sleep=True)
    route.store.notice_wipes()
    assert_same_bits(layer.weight.cpu(), new_weight().tril())
    packed_of(layer).data.fill_(byte)
    route.store.notice_wipes()
    assert not try_linear(layer, x, None).any()
    layer.weight.data.copy_(new_weight(1))
    assert_same_bits(try_linear(layer, x, None), plain_linear(x, new_weight(1).to(device)))
    assert route.report().kept == {}


@pytest.mark.gpu
def test_an_engines_pool_gets_the_packed_buffers_and_no_temporary():
    pool, weight = torch.cuda.MemPool(), gaussian(8192, 4096, scale=0.02)
    with torch.cuda.use_mem_pool(pool):
        layers = [blank_layer(weight.shape, "cuda") for _ in range(4)]
        before = sum(segment["total_size"] for segment in pool.snapshot())
        for layer in layers:
            layer.weight.data.copy_(weight)
        values.flush_all()
    assert sum(segment["total_size"] for segment in pool.snapshot()) == before < 3.2 * weight.nbytes
    assert_same_bits(layers[0].weight.cpu(), weight)


def test_two_shards_of_a_blank_weight_are_written_by_one_call():
    layer = blank_layer()
    torch._foreach_copy_(list(layer.weight.data.chunk(2)), list(new_weight().chunk(2)))
    others = [blank_layer() for _ in range(2)]
    for other in others:  # These push it out of the open ones.
        other.weight.data.copy_(new_weight(1))
    assert_same_bits(layer.weight.clone(), new_weight())


def test_a_weight_that_is_made_a_view_of_another_shares_its_values():
    """As vLLM's indexers do with `weights_proj`."""
    fused, part = blank_layer((128, 256), preallocates=False), blank_layer(preallocates=False)
    whole = fused.weight.data
    del fused.weight
    part.weight.data = whole[64:]
    part.weight.data.copy_(new_weight())
    assert_same_bits(whole[64:].clone(), new_weight())
    assert (type(whole), part.weight.data_ptr()) == (torch.Tensor, whole[64:].data_ptr())
    assert list(attach(part).report().declined.values()) == ["another tensor shares its storage"]


@pytest.mark.parametrize("preallocates", [False, True])
def test_an_address_that_was_taken_while_loading_stays_valid(preallocates):
    layers = [blank_layer(preallocates=preallocates) for _ in range(2)]
    addresses = [layer.weight.data_ptr() for layer in layers]
    loading.restore_unless(torch.nn.ModuleList(layers), lambda each: preallocates)
    declined = attach(*layers).report().declined
    assert list(declined.values()) == ["other code has taken its address"] * 2
    assert [layer.weight.data_ptr() for layer in layers] == addresses


def test_interleaved_layers_are_repacked_no_more_often_for_having_more_experts(monkeypatch):
    repack = Mock(side_effect=packing.repack)
    monkeypatch.setattr(packing, "repack", repack)

    def repackings(experts):
        repack.reset_mock()
        layers = [blank_layer((experts, 16, 64)) for _ in range(3)]
        expected = [gaussian(experts, 16, 64, scale=0.02, seed=i) for i in range(3)]
        for expert in range(experts):
            for layer, weight in zip(layers, expected, strict=True):
                source = weight[expert].clone()
                layer.weight.data[expert].copy_(source)
                source.zero_()  # A loader may use its buffer again.
        values.flush_all()
        for layer, weight in zip(layers, expected, strict=True):
            assert_same_bits(unpack(packed_of(layer)), weight)
        return repack.call_count

    assert repackings(80) <= 2 * repackings(8)
