"""packed-linear with the originals freed, on plain torch layers."""

import copy
import gc
import io

import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import save  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402

from kernel_routes.errors import RouteError  # noqa: E402
from kernel_routes.ops import deterministic_linear, plain_linear, unpack  # noqa: E402
from kernel_routes.routes.linear.layer import try_linear  # noqa: E402
from kernel_routes.weights import values  # noqa: E402
from kernel_routes.weights.entry import Entry  # noqa: E402
from support.packed_route import WRITES, X, adopt, layer_of, new_weight  # noqa: E402
from support.tensors import assert_same_bits, gaussian, relative_error  # noqa: E402

BOTH_MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def assert_serves(layer, weight):
    x = X.to(weight.device)
    assert_same_bits(try_linear(layer, x, None), plain_linear(x, weight))


def test_the_storage_is_freed_and_the_parameter_stays_what_it_was(device):
    class Sharded(torch.nn.Parameter): ...

    layer = layer_of(gaussian(256, 256, scale=0.02, device=device), Sharded)
    parameter, storage = layer.weight, StorageWeakRef(layer.weight.untyped_storage())
    parameter.output_dim = 0
    found = adopt(layer).report()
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
    "numpy": lambda w: torch.from_numpy(w.view(torch.int16).numpy(force=True)).float(),
    "deepcopy": lambda w: copy.deepcopy(w).detach(),
}


@BOTH_MODES
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_the_right_values_and_keeps_nothing(read, mode, device):
    layer = layer_of(new_weight().to(device))
    route = adopt(layer)
    with mode():
        assert_same_bits(read(layer.weight), read(new_weight().to(device)))
    assert route.report().kept == {}


def test_saving_works_or_is_refused_aloud():
    layer, file = layer_of(new_weight()), io.BytesIO()
    adopt(layer)
    torch.save(layer.state_dict(), file)
    assert b"kernel_routes" not in file.getvalue()
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()))["weight"], new_weight())
    for raw in (lambda w: save({"w": w}), torch.from_dlpack):
        with pytest.raises(RouteError, match=r"layers\.0\.proj\.weight.*KEEP_ORIGINAL=1"):
            raw(layer.weight.detach())
    with pytest.raises(RouteError, match="has no address"):
        layer.weight.data_ptr()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.nn.Parameter(new_weight(), False).data = layer.weight.data


def test_a_model_that_reads_the_weight_gets_it_back_for_good(device, caplog):
    layer = layer_of(new_weight().to(device))
    route = adopt(layer)
    with values.serving():
        address = layer.weight.data_ptr()
        assert layer.weight[1].data_ptr() == address + 512
    layer.weight.data.copy_(new_weight(1))
    route.store.refresh()
    assert layer.weight.data_ptr() == address
    assert_serves(layer, new_weight(1).to(device))
    assert caplog.text.count("reads layers.0.proj.weight itself") == 1
    assert route.report().extra_bytes > 0
    assert list(route.report().kept) == ["layers.0.proj"]


def test_compiled_code_sees_the_weights_shape_and_cannot_read_garbage():
    layer = layer_of(new_weight())
    adopt(layer)

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    def forward(x):
        return try_linear(layer, x.to(layer.weight.dtype), None) * layer.weight.shape[0]

    assert_same_bits(compiled(forward)(X), plain_linear(X, new_weight()) * 64)
    with pytest.raises(Exception, match="HeldOnlyInPackedForm"):
        compiled(lambda x: torch.nn.functional.linear(x, layer.weight))(X)


@BOTH_MODES
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_write_equals_a_cold_start(write, mode, device):
    layer, plain = (layer_of(new_weight().to(device)) for _ in range(2))
    route = adopt(layer)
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


def test_a_step_asks_only_the_layers_that_could_have_changed(monkeypatch):
    layers = [layer_of(new_weight(seed)) for seed in range(3)]
    route, asked = adopt(*layers), []
    WRITES["copy_"](layers[0], new_weight(3))
    WRITES["data ="](layers[1], new_weight(4))  # Its giver can write it again.
    route.store.refresh(), route.store.refresh()
    monkeypatch.setattr(Entry, "is_stale", lambda self: asked.append(self.name))
    route.store.refresh()
    assert asked == ["layers.1.proj"]


@pytest.mark.parametrize("write", ["data =", "weight ="])
def test_a_tensor_that_was_put_in_is_still_followed(write):
    layer, new = layer_of(new_weight()), new_weight(1)
    route = adopt(layer)
    WRITES[write](layer, new)
    route.store.refresh()
    new.copy_(new_weight(2))
    route.store.refresh()
    assert_same_bits(unpack(route.store.find(layer).stored), new_weight(2))


def test_dummy_weights_become_real_in_parts_with_one_layer_open_at_a_time(device):
    layers = [
        layer_of(torch.empty(64, 256).uniform_(-1e-3, 1e-3).bfloat16().to(device)) for _ in "abc"
    ]
    route = adopt(*layers)
    for rows in (slice(0, 40), slice(40, 64)):
        for seed, layer in enumerate(layers):
            layer.weight.data[rows].copy_(4 * new_weight(seed)[rows])
    assert [route.store.find(layer).is_stale() for layer in layers] == [False, False, True]
    route.store.refresh()
    for seed, layer in enumerate(layers):
        assert_serves(layer, 4 * new_weight(seed).to(device))
    assert route.report().kept == {}


def test_an_update_that_cannot_fit_stops_everything_until_one_does(device):
    layers = [layer_of(new_weight(seed).to(device)) for seed in range(2)]
    route = adopt(*layers)
    layers[0].weight.data.copy_(new_weight().tril())
    layers[1].weight.data.copy_(new_weight(5))
    for attempt in (
        route.store.refresh,
        lambda: assert_serves(layers[0], new_weight().to(device)),
    ) * 2:
        with pytest.raises(RouteError, match=r"layers\.0\.proj\.weight does not fit.*escapes"):
            attempt()
    layers[0].weight.data.copy_(new_weight(6))
    route.store.refresh()
    assert_serves(layers[0], new_weight(6).to(device))
    assert_serves(layers[1], new_weight(5).to(device))


def test_an_original_stays_where_something_else_needs_it():
    viewed, part = layer_of(new_weight()), layer_of(torch.cat([new_weight()] * 2)[64:])
    view = viewed.weight[:3]
    assert set(adopt(viewed, part).report().kept.values()) == {"another tensor shares its storage"}
    assert_same_bits(view.detach(), new_weight()[:3])
    found = adopt(layer_of(new_weight()), can_sleep=True).report()
    assert "sleep mode" in found.kept["layers.0.proj"]
    assert found.extra_bytes > 0


@pytest.mark.parametrize(("keep", "kept"), [("auto", ["RDMA needs its storage"]), ("0", [])])
def test_an_engine_feature_that_needs_storage_keeps_it_unless_told(keep, kept, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_KEEP_ORIGINAL", keep)
    route = adopt(layer_of(new_weight()), storage_user="RDMA")
    assert list(route.report().kept.values()) == kept


def test_dummy_weights_leave_room_for_real_ones_with_many_escapes():
    real = new_weight()
    real[::2, 0] = 0  # One lane in 16.
    dummy, other = (layer_of(torch.full_like(real, 1e-3)) for _ in range(2))
    routes = adopt(dummy, has_dummy_weights=True), adopt(other)
    dummy.weight.data.copy_(real), other.weight.data.copy_(real)
    routes[0].store.refresh()
    assert_serves(dummy, real)
    with pytest.raises(RouteError, match="more escapes"):
        routes[1].store.refresh()


@pytest.mark.parametrize("keep", ["0", "1"])
def test_in_an_invariant_mode_every_batch_has_the_deterministic_bits(keep, device, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_KEEP_ORIGINAL", keep)
    layer, x = layer_of(new_weight().to(device)), gaussian(300, 256, device=device)
    route = adopt(layer, is_invariant=True)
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
    adopt(*layers)
    assert torch.cuda.max_memory_reserved() - before < largest_layer
    assert before - torch.cuda.memory_reserved() > 0.22 * sum(x.weight.nbytes for x in layers)
