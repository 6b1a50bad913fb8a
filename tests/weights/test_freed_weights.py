"""packed-linear with the originals freed, on plain torch layers."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from torch.multiprocessing.reductions import StorageWeakRef

from kernel_routes.engines import updates
from kernel_routes.errors import RouteError
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.layers.linear.layer import try_linear
from kernel_routes.ops import deterministic_linear, plain_linear, unpack
from kernel_routes.weights import activity
from kernel_routes.weights.entry import FreedEntry
from kernel_routes.weights.values import State, Values
from support.packed_route import WRITES, X, attach, layer_of, new_weight
from support.tensors import assert_same_bits, gaussian, relative_error
from support.updates import EDITS, edited

BOTH_MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def assert_serves(layer, weight):
    x = X.to(weight.device)
    assert_same_bits(try_linear(layer, x, None), plain_linear(x, weight))


def test_the_storage_is_freed_and_the_parameter_stays_what_it_was(device):
    class Sharded(torch.nn.Parameter): ...

    layer = layer_of(gaussian(256, 256, scale=0.02, device=device), Sharded)
    parameter, storage = layer.weight, StorageWeakRef(layer.weight.untyped_storage())
    parameter.output_dim = 0
    found = attach(layer).report()
    gc.collect()
    assert storage.expired()
    assert found.extra_bytes < -0.23 * 2 * 256**2
    assert layer.weight is parameter
    assert isinstance(parameter, Sharded)
    assert (parameter.output_dim, parameter.shape, parameter.device.type) == (0, (256, 256), device)
    x = gaussian(200, 256, device=device)
    expected = x.double() @ parameter.double().T
    assert relative_error(try_linear(layer, x, None), expected) < 2**-8


READS = {
    "clone": lambda w: w.clone(),
    "cpu": lambda w: w.data.float().cpu(),
    "slice": lambda w: w[3:40:2, 7:].T + 0,
    "bytes": lambda w: w.detach().view(torch.uint8)[5].int().float(),
    "chunk": lambda w: torch.cat(w.chunk(2)[::-1]),
    "reshape": lambda w: w.T.reshape(-1).clone(),
    "product": lambda w: torch.nn.functional.linear(X.to(w.device), w),
    "tolist": lambda w: torch.tensor(w[2].tolist()),
    "numpy": lambda w: torch.tensor(w.view(torch.int16).numpy(force=True)).float(),
    "deepcopy": lambda w: copy.deepcopy(w).detach(),
}


@BOTH_MODES
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_the_right_values_and_keeps_nothing(read, mode, device):
    layer = layer_of(new_weight().to(device))
    route = attach(layer)
    with mode():
        assert_same_bits(read(layer.weight), read(new_weight().to(device)))
    assert route.report().kept == {}


def test_saving_works_or_is_refused_aloud():
    layer, file = layer_of(new_weight()), io.BytesIO()
    attach(layer)
    torch.save(layer.state_dict(), file)
    assert b"kernel_routes" not in file.getvalue()
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()))["weight"], new_weight())
    with pytest.raises(RouteError, match=r"layers\.0\.proj\.weight.*KEEP_ORIGINAL=1"):
        torch.from_dlpack(layer.weight.detach())
    with pytest.raises(RouteError, match="has no address"):
        layer.weight.data_ptr()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.nn.Parameter(new_weight(), False).data = layer.weight.data


def test_a_model_that_reads_the_weight_gets_it_back_in_place_of_the_packed_one(device, caplog):
    layer = layer_of(new_weight().to(device))
    route = attach(layer)
    buffer = StorageWeakRef(route.store.find(layer).stored.data.untyped_storage())
    with activity.serving():
        address = layer.weight.data_ptr()
        assert layer.weight[1].data_ptr() == address + 512
    layer.weight.data.copy_(new_weight(1))
    route.store.refresh()
    assert (layer.weight.data_ptr(), buffer.expired()) == (address, True)
    assert_same_bits(layer.weight.cpu(), new_weight(1))
    assert try_linear(layer, X.to(device), None) is None
    assert caplog.text.count("reads layers.0.proj.weight directly") == 1
    found = route.report()
    assert (found.extra_bytes, found.calls, list(found.declined)) == (0, {}, ["layers.0.proj"])


def test_where_a_graph_holds_the_packed_form_both_stay_within_the_bound(monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_MAX_EXTRA_MEMORY", "30kB")
    layers = [layer_of(new_weight()) for _ in range(2)]
    route = attach(*layers)
    for layer in layers:
        route.store.find(layer).values.buffer.is_captured = True
    with activity.serving():
        layers[0].weight.sum()
        with pytest.raises(RouteError, match="within KERNEL_ROUTES_MAX_EXTRA_MEMORY"):
            layers[1].weight.sum()
    layers[0].weight.data.copy_(new_weight(1))
    assert_serves(layers[0], new_weight(1))
    assert (list(route.report().kept), route.report().extra_bytes > 0) == (["layers.0.proj"], True)


def test_several_weights_are_written_by_one_call(device):
    layers = [layer_of(new_weight().to(device)) for _ in range(3)]
    attach(*layers)
    new = [new_weight(seed).to(device) for seed in range(1, 5)]
    torch._foreach_copy_([*(layer.state_dict()["weight"] for layer in layers), new[0] * 0], new)
    torch._foreach_mul_([layer.weight for layer in layers], 2)
    for layer, weight in zip(layers, new, strict=False):
        assert_serves(layer, 2 * weight)


def test_it_is_sent_and_received_by_a_broadcast():
    layers, store = [layer_of(new_weight(seed)) for seed in range(2)], torch.distributed.HashStore()
    attach(*layers)

    def broadcast(rank):
        group = torch.distributed.ProcessGroup(store, rank, 2)
        gloo = torch.distributed.ProcessGroupGloo(store, rank, 2)
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
        tensors = (
            [layers[0].weight, torch.zeros(64, 256).bfloat16()],
            [new_weight(5), layers[1].weight],
        )
        for turn in tensors:
            group.broadcast([turn[rank]], torch.distributed.BroadcastOptions()).wait()
        return tensors[0][1]

    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(list(pool.map(broadcast, range(2)))[1], new_weight(0))
    assert_serves(layers[1], new_weight(5))


def test_native_code_gets_an_error_and_no_null_pointer():
    layer = layer_of(new_weight())
    attach(layer)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(layer.weight)
    echo = pytest.importorskip("tvm_ffi").get_global_func("testing.echo")
    with pytest.raises(RouteError, match="held only in packed form"):
        echo(layer.weight)
    with activity.serving():
        assert_same_bits(torch.from_dlpack(echo(layer.weight)), new_weight())


def test_compiled_code_sees_the_weights_shape_and_cannot_read_garbage():
    layer = layer_of(new_weight())
    attach(layer)

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    def forward(x):
        return try_linear(layer, x.to(layer.weight.dtype), None) * layer.weight.shape[0]

    assert_same_bits(compiled(forward)(X), plain_linear(X, new_weight()) * 64)
    with pytest.raises(Exception, match="FreedWeight"):
        compiled(lambda x: torch.nn.functional.linear(x, layer.weight))(X)


@BOTH_MODES
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_write_equals_a_cold_start(write, mode, device):
    layer, plain = (layer_of(new_weight().to(device)) for _ in range(2))
    route = attach(layer)
    for seed in (1, 2):
        new = new_weight(seed).to(device)
        with mode():
            write(layer, new), write(plain, new.clone())
        route.store.refresh()
        # A graph's replay reads this with no call that could catch up.
        assert_same_bits(unpack(route.store.find(layer).stored), plain.weight.detach())
        assert_serves(layer, plain.weight)
        assert_same_bits(layer.weight.clone(), plain.weight.detach())
        route.store.refresh()


def test_a_step_asks_no_layer_while_no_weight_has_changed(monkeypatch):
    layers = [layer_of(new_weight(seed)) for seed in range(3)]
    route, asked = attach(*layers), []
    WRITES["copy_"](layers[0], new_weight(3))
    WRITES["data ="](layers[1], new_weight(4))
    route.store.refresh(), route.store.refresh()
    monkeypatch.setattr(FreedEntry, "is_stale", lambda self: asked.append(self.name))
    route.store.refresh()
    assert asked == []


@pytest.mark.parametrize("write", ["data =", "weight ="])
def test_a_tensor_that_was_put_in_is_still_followed(write):
    layer, new = layer_of(new_weight()), new_weight(1)
    route = attach(layer)
    WRITES[write](layer, new)
    route.store.refresh()
    new.copy_(new_weight(2))
    route.store.refresh()
    assert_same_bits(unpack(route.store.find(layer).stored), new_weight(2))


def test_dummy_weights_become_real_in_parts_with_two_layers_open_at_a_time(device):
    layers = [
        layer_of(torch.empty(64, 256).uniform_(-1e-3, 1e-3).bfloat16().to(device)) for _ in "abc"
    ]
    route = attach(*layers)
    for rows in (slice(0, 40), slice(40, 64)):
        for seed, layer in enumerate(layers):
            layer.weight.data[rows].copy_(4 * new_weight(seed)[rows])
    assert sum(route.store.find(layer).values.state is State.OPEN for layer in layers) == 2
    route.store.refresh()
    for seed, layer in enumerate(layers):
        assert_serves(layer, 4 * new_weight(seed).to(device))
    assert route.report().kept == {}


@pytest.mark.parametrize("kind", EDITS)
def test_any_update_fits_and_so_does_a_cold_start_on_it(kind, device):
    new = edited(new_weight(1), kind).to(device)
    updated, cold = layer_of(new_weight().to(device)), layer_of(new.clone())
    route = attach(updated, cold)
    updated.weight.data.copy_(new)
    route.store.refresh()
    assert_serves(updated, new), assert_serves(cold, new)


@pytest.fixture
def starve(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    yield lambda owner, name: monkeypatch.setattr(owner, name, fail)
    monkeypatch.undo()
    gc.collect()


@pytest.mark.parametrize(
    "failing", [(PackedWeight, "make_room"), (PackedWeight, "encode"), (Values, "_unpack")]
)
def test_a_write_that_finds_no_memory_stops_everything_until_it_is_repeated(
    failing, starve, monkeypatch
):
    layer, new = layer_of(new_weight()), new_weight(1)
    route = attach(layer)

    def write(rows):
        updates.run(lambda: layer.weight.data[rows].copy_(new[rows]), is_whole=False)
        return activity.NOW.take_failure()

    starve(*failing)
    assert "no memory to update layers.0.proj.weight" in write(slice(64))
    monkeypatch.undo()
    for rows in (slice(40, 64), slice(40)):
        for attempt in (route.store.refresh, lambda: try_linear(layer, X, None)):
            with pytest.raises(RouteError, match="ran out of memory"):
                attempt()
        assert write(rows) is None
    route.store.refresh()
    assert_serves(layer, new)


def test_outside_an_update_call_the_lack_of_memory_is_raised_at_once(starve):
    layer = layer_of(new_weight())
    attach(layer)
    starve(Values, "_unpack")
    with pytest.raises(torch.OutOfMemoryError, match="no memory to update"):
        layer.weight.data.copy_(new_weight(1))


@pytest.mark.gpu
def test_a_gpu_that_is_really_full_refuses_the_update_and_takes_it_later():
    weight = gaussian(8192, 4096, scale=0.02, device="cuda")
    layer, new = layer_of(weight.clone()), edited(weight, "pruned 2:4")
    route = attach(layer)
    for spare in (0, 1.2 * weight.nbytes, None):  # For no copy, for no patches, and for all.
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved() + (2**40 if spare is None else spare)
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / torch.cuda.mem_get_info()[1]))
        updates.run(lambda: layer.weight.data.copy_(new), is_whole=True)
        torch.cuda.set_per_process_memory_fraction(1.0)
        assert (
            (activity.NOW.take_failure() is None)
            == (spare is None)
            != route.store.has_lost_writes()
        )
    assert_same_bits(unpack(route.store.find(layer).stored), new)


def test_a_layer_whose_original_cannot_be_freed_is_declined_and_not_copied():
    viewed, part = layer_of(new_weight()), layer_of(torch.cat([new_weight()] * 2)[64:])
    view = viewed.weight[:3]
    cases = {
        "another tensor shares its storage": attach(viewed, part),
        "sleep mode": attach(layer_of(new_weight()), can_sleep=True),
        "RDMA needs its weight's storage": attach(layer_of(new_weight()), storage_user="RDMA"),
        "a cache holds its weight": attach(layer_of(new_weight()), storage_owner="a cache"),
        "the model reads it": attach(layer_of(new_weight()), other_reader="the model reads it"),
    }
    for reason, route in cases.items():
        found = route.report()
        assert (found.calls, found.extra_bytes) == ({}, 0)
        assert {reason in given for given in found.declined.values()} == {True}
    assert_same_bits(view.detach(), new_weight()[:3])


@pytest.mark.parametrize(("keep", "is_copied"), [("1", True), ("0", False)])
def test_the_user_can_have_such_a_layer_served_anyway(keep, is_copied, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_KEEP_ORIGINAL", keep)
    found = attach(layer_of(new_weight()), storage_user="RDMA").report()
    assert list(found.calls) == ["layers.0.proj"]
    assert (bool(found.kept), found.extra_bytes > 0) == (is_copied, is_copied)


def test_a_weight_of_few_rows_is_declined_for_its_padding():
    (reason,) = attach(layer_of(new_weight()[:8].clone())).report().declined.values()
    assert "padded to tiles of 16 rows" in reason


@pytest.mark.parametrize("keep", ["0", "1"])
def test_in_an_invariant_mode_every_batch_has_the_deterministic_bits(keep, device, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_KEEP_ORIGINAL", keep)
    layer, x = layer_of(new_weight().to(device)), gaussian(300, 256, device=device)
    route = attach(layer, is_invariant=True)
    expected = deterministic_linear(x, new_weight().to(device))
    for tokens in (1, 40, 300):
        assert_same_bits(try_linear(layer, x[:tokens], None), expected[:tokens])
    assert route.report().calls == {"layers.0.proj": 3}


@pytest.mark.gpu
def test_freeing_raises_the_peak_by_less_than_a_layer():
    gc.collect()
    torch.cuda.empty_cache()  # As in an engine, each weight then has a block of its own.
    weights = (torch.empty(12288, 4096, dtype=torch.bfloat16, device="cuda") for _ in range(8))
    layers = [layer_of(weight.normal_(std=0.02)) for weight in weights]
    before, largest_layer = torch.cuda.memory_reserved(), 2 * 24576 * 4096
    torch.cuda.reset_peak_memory_stats()
    attach(*layers)
    assert torch.cuda.max_memory_reserved() - before < largest_layer
    assert before - torch.cuda.memory_reserved() > 0.22 * sum(x.weight.nbytes for x in layers)
