"""The route's own decisions, with unpacked weights kept. tests/engines covers the hooks."""

import copy
import io

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.cuda.device import Gpu
from kernel_routes.engines import report, weights_changed
from kernel_routes.errors import RouteError
from kernel_routes.kernels.gemm import heuristics
from kernel_routes.layers.linear.layer import try_linear
from kernel_routes.ops import plain_linear
from kernel_routes.weights.store import memory_bound
from support.packed_route import GIB, WRITES, X, attach, layer_of, new_weight
from support.tensors import assert_same_bits, gaussian


@pytest.fixture(autouse=True)
def keep_unpacked_weights(monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_KEEP_ORIGINAL", "1")


def test_declined_layers_are_reported_with_their_reasons():
    good = layer_of(new_weight())
    sparse = new_weight()
    sparse[:, ::2] = 0
    others = (new_weight().half(), sparse, gaussian(64, 250), good.weight.detach())
    route = attach(good, *map(layer_of, others))
    assert try_linear(good, X, None) is not None

    lines = report.render("title", {"packed-linear": route.report()}, {}).splitlines()
    assert lines[2].split()[:5] == ["packed-linear", "1", "of", "1", "4"]
    for reason in ("float16, not bfloat16", "would not shrink", "16 bytes", "shares its weight"):
        assert sum(reason in line and "1 x layers.*.proj" in line for line in lines) == 1


def test_a_declined_layers_calls_go_to_the_engine_without_a_failed_look_up(monkeypatch):
    layer = layer_of(new_weight().half())
    attach(layer)
    with monkeypatch.context() as patched:
        patched.setattr(torch.nn.Module, "__getattr__", lambda _, name: pytest.fail(name))
        assert try_linear(layer, X, None) is None


def test_layers_past_the_memory_bound_are_declined(monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES_MAX_EXTRA_MEMORY", "60kB")
    layers = [layer_of(new_weight(seed)) for seed in range(3)]
    route = attach(*layers)
    found = route.report()
    assert 0 < found.extra_bytes <= 60_000
    assert list(found.declined) == ["layers.2.proj"]
    assert "KERNEL_ROUTES_MAX_EXTRA_MEMORY" in found.declined["layers.2.proj"]
    served = [try_linear(layer, X, None) is not None for layer in layers]
    assert served == [True, True, False]


def test_no_room_and_offloading_are_refused():
    with pytest.raises(RouteError, match="no room"):
        attach(layer_of(new_weight()), kv_room=1000)
    with pytest.raises(RouteError, match="offloads"):
        attach(layer_of(new_weight()), offloads=True)


@pytest.mark.parametrize(
    ("room", "floor", "bound"), [(60, 1, 20), (60, 50, 10), (60, 70, 0), (-5, 0, 0)]
)
def test_the_default_bound_leaves_the_kv_cache_two_thirds_and_one_request(room, floor, bound):
    assert memory_bound(room * GIB, floor * GIB) == bound * GIB


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_write_leaves_a_stale_copy(write, mode):
    layer = layer_of(new_weight())
    route = attach(layer)
    for seed in (1, 2):
        new = new_weight(seed)
        with mode():
            write(layer, new)
            assert try_linear(layer, X, None) is None
            route.store.refresh()
            assert_same_bits(try_linear(layer, X, None), plain_linear(X, layer.weight))


@pytest.mark.parametrize("write", ["data =", "weight ="])
def test_a_replacement_made_in_inference_mode_is_refused_aloud(write):
    layer = layer_of(new_weight())
    route = attach(layer)
    with torch.inference_mode():
        WRITES[write](layer, new_weight(1))
    assert try_linear(layer, X, None) is None
    with pytest.raises(RouteError, match="inference mode"):
        route.store.refresh()


def test_what_is_taken_from_a_watched_weight_saves_as_a_plain_tensor():
    layer = layer_of(new_weight())
    attach(layer)
    file = io.BytesIO()
    torch.save({**layer.state_dict(), "slice": copy.deepcopy(layer.weight[:4])}, file)
    assert b"kernel_routes" not in file.getvalue()
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()))["weight"], new_weight())
    assert isinstance(torch.nn.Parameter(layer.weight[:4]), torch.nn.Parameter)


def test_an_update_that_overflows_warns_and_recovers(caplog):
    layer = layer_of(new_weight())
    route = attach(layer)
    for weight, overflows in ((new_weight().tril(), True), (new_weight(1), False)):
        layer.weight.data.copy_(weight)
        route.store.refresh()
        assert_same_bits(try_linear(layer, X, None), plain_linear(X, layer.weight))
        assert bool(route.report().unpacked) == overflows
    assert caplog.text.count("more escapes than were reserved") == 1


def test_a_write_that_torch_cannot_see_is_announced_by_weights_changed():
    layer = layer_of(new_weight())
    route = attach(layer)
    layer.weight.view(torch.int16).numpy()[:] = new_weight(1).view(torch.int16).numpy()
    weights_changed()
    route.store.refresh()
    assert_same_bits(try_linear(layer, X, None), plain_linear(X, new_weight(1)))


def test_a_weight_of_another_shape_is_refused_aloud():
    layer = layer_of(new_weight())
    route = attach(layer)
    layer.weight.data = gaussian(32, 256)
    with pytest.raises(RouteError, match=r"layers\.0\.proj\.weight"):
        route.store.refresh()


@pytest.mark.parametrize("multiprocessors", [108, 114, 132, 148])
@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize(
    ("hidden", "inner", "queries", "layers", "vocabulary"),
    [(4096, 14336, 4096, 32, 128256), (5120, 25600, 8192, 64, 151936)],
    ids=["Llama-3-8B", "Qwen3-32B"],
)
def test_nearly_all_linear_bytes_are_eligible(
    hidden, inner, queries, layers, vocabulary, tp, multiprocessors
):
    device = Gpu(90, multiprocessors, 227 * 1024)
    per_layer = [
        ((queries + 2048) // tp, hidden),
        (hidden, queries // tp),
        (2 * inner // tp, hidden),
        (hidden, inner // tp),
    ]
    shapes = [*per_layer * layers, (vocabulary // tp, hidden)]
    eligible = sum(n * k for n, k in shapes if heuristics.max_tokens_on(device, n, k) >= 16)
    assert eligible >= 0.95 * sum(n * k for n, k in shapes)


@pytest.mark.parametrize(
    ("shape", "served"), [((256, 128), True), ((1024, 128), False), ((2048, 576), True)]
)
def test_short_rows_are_served_only_where_they_were_measured_ahead(shape, served):
    assert (heuristics.max_tokens_on(Gpu(90, 132, 227 * 1024), *shape) > 0) == served
