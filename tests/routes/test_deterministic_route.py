import logging
from types import SimpleNamespace

import pytest

from kernel_routes.errors import RouteError
from kernel_routes.selection import Target, select

torch = pytest.importorskip("torch")
nn = torch.nn

from kernel_routes.layers.linear.finding import LinearLayer
from kernel_routes.routes.deterministic_linear import model as route

HOPPER = Target("vllm", "sm_90")


def test_beside_auto_it_stays_deterministic():
    selection = select(HOPPER, {"KERNEL_ROUTES": "auto,deterministic-linear"})
    assert [found.name for found in selection.active] == [
        "gated-residual",
        "exact-topk",
        "deterministic-linear",
    ]
    assert "depend on the batch size" in selection.left_out["aux-gemv-exact"]


def test_packed_weights_can_join_it_and_a_route_whose_bits_follow_the_batch_cannot():
    assert len(select(HOPPER, {"KERNEL_ROUTES": "packed-linear,deterministic-linear"}).active) == 2
    with pytest.raises(RouteError, match=r"aux-gemv-exact.*deterministic-linear"):
        select(HOPPER, {"KERNEL_ROUTES": "aux-gemv-exact,deterministic-linear"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((3, None, {}), "1, 2, 4 or 8, not 3"),
        ((16, None, {}), "not 16"),
        ((2, "--flag", {}), "add --flag"),
        ((2, None, {"one": False, "another": True}), "with another"),
    ],
)
def test_a_setting_that_would_break_the_contract_is_named(settings, message):
    with pytest.raises(RouteError, match=message):
        route.check_settings(*settings)


class Row(nn.Module):
    def __init__(self, columns, shards=1, dtype=torch.bfloat16):
        super().__init__()
        self.input_size = columns
        self.weight = nn.Parameter(torch.zeros(8, columns // shards, dtype=dtype))


class FusedMoE(nn.Module): ...


@pytest.fixture
def attach():
    def start(layers, *others):
        model = nn.ModuleList([*(layer.module for layer in layers), *others])
        loaded = SimpleNamespace(model=model, owners={}, log=logging.getLogger("route"))
        loaded.on_main_stream = set()
        loaded.attention = None
        return route.DeterministicLinear(
            loaded, layers, Row, SimpleNamespace(size=2, rank=0)
        ).report()

    return start


@pytest.mark.parametrize(
    ("module", "message"),
    [(Row(576, 2), "proj: .*576 columns.*multiple of 128"), (Row(512, 4), "other than the TP")],
)
def test_a_shard_that_is_no_subtree_stops_the_server(attach, module, message):
    with pytest.raises(RouteError, match=message):
        attach([LinearLayer("proj", module, None)])


def test_what_lies_outside_the_contract_is_said_at_start_up(attach, caplog):
    layers = [
        LinearLayer("plain", Row(256, 2), None),
        LinearLayer("fp8", Row(256), "it has a method of its own"),
        LinearLayer("router", Row(256, dtype=torch.float32), None),
        LinearLayer("shared_experts.down", Row(200, 2), None),
    ]
    report = attach(layers, FusedMoE())
    assert list(report.calls) == ["plain"]
    assert list(report.declined) == ["fp8", "router", "shared_experts.down"]
    assert "3 quantized or otherwise declined layers, 1 MoE layers" in caplog.text
    assert report.notes[0] in caplog.text
