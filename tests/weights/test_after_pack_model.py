"""A packed model under torch's transforms, on several threads, and when something fails."""

import copy
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

torch = pytest.importorskip("torch")

from torch import nn

from kernel_routes.engines import updates
from kernel_routes.errors import RouteError
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.ops import plain_linear
from kernel_routes.transformers import pack_model
from kernel_routes.weights.activity import NOW
from kernel_routes.weights.freed_tensor import values_of
from support.packed_route import X, attach, layer_of, new_weight
from support.tensors import assert_same_bits


def linear(seed=0):
    layer = nn.Linear(256, 64, bias=False)
    layer.weight = nn.Parameter(new_weight(seed), False)
    return layer


def under_autocast(dtype, x):
    def call(layer):
        with torch.autocast("cpu", dtype):
            return layer(x)

    return call


CALLS = {
    "jvp": lambda layer: torch.func.jvp(layer, (X,), (X,))[1],
    "vmap": lambda layer: torch.vmap(layer)(X),
    "FP16 autocast": under_autocast(torch.float16, X),
    "BF16 autocast": under_autocast(torch.bfloat16, X.float()),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_torchs_transforms_give_the_plain_layers_result(call):
    assert_same_bits(call(pack_model(linear())), call(linear()))


def test_a_packing_that_finds_no_memory_loses_no_write(monkeypatch):
    layers = pack_model(nn.ModuleList([linear() for _ in range(3)]))
    layers[0].weight.copy_(new_weight(1)), layers[1].weight.copy_(new_weight(2))
    with monkeypatch.context() as patched:
        patched.setattr(PackedWeight, "encode", Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError):
            layers[2].weight.copy_(new_weight(3))
    for layer, seed in zip(layers, (1, 2, 0), strict=True):
        assert_same_bits(layer(X), plain_linear(X, new_weight(seed)))


def test_a_weight_that_an_update_lost_cannot_be_read(monkeypatch):
    layer = layer_of(new_weight())
    attach(layer)
    monkeypatch.setattr(PackedWeight, "encode", Mock(side_effect=torch.OutOfMemoryError))
    updates.run(lambda: layer.weight.copy_(new_weight(1)), is_whole=False)
    assert NOW.take_failure()
    for read in (torch.clone, copy.deepcopy):
        with pytest.raises(RouteError, match="ran out of memory"):
            read(layer.weight)


def test_data_that_torch_refuses_changes_nothing():
    weight = pack_model(linear()).weight
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        weight.data = torch.empty(64, 256, device="meta")
    assert_same_bits(weight.clone(), new_weight())


def test_a_weight_that_a_graph_reads_keeps_its_buffer():
    layer = pack_model(linear())
    values_of(layer.weight).buffer.is_captured = True
    for change in (layer.float, lambda: setattr(layer.weight, "data", new_weight(1))):
        with pytest.raises(RouteError, match="CUDA graph"):
            change()
    assert_same_bits(layer.bfloat16().weight.clone(), new_weight())


def test_threads_that_follow_a_write_repack_once(monkeypatch):
    layer = pack_model(linear())
    layer.weight.copy_(new_weight(1))
    encode, calls = PackedWeight.encode, []

    def slowly(*args):
        calls.append(time.sleep(0.05))
        encode(*args)

    monkeypatch.setattr(PackedWeight, "encode", slowly)
    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(layer, [X] * 4):
            assert_same_bits(out, plain_linear(X, new_weight(1)))
    assert len(calls) == 1


def test_a_deleted_models_memory_goes_at_once():
    layer = copy.deepcopy(pack_model(linear()))
    values = weakref.ref(values_of(layer.weight))
    gc.disable()
    try:
        del layer
        assert values() is None
    finally:
        gc.enable()


def test_a_conversion_keeps_the_gradient():
    layer = pack_model(linear()).requires_grad_(True)
    layer(X).sum().backward()
    expected = layer.weight.grad.float()
    assert torch.equal(layer.float().weight.grad, expected)


def test_accelerate_can_offload_it():
    accelerate = pytest.importorskip("accelerate")
    offloaded = accelerate.cpu_offload(pack_model(nn.Sequential(linear())), "cpu")
    for _ in range(2):
        torch.testing.assert_close(offloaded(X), linear()(X))
