"""Which layers and calls the route takes. tests/engines holds its hooks to the real engines."""

import contextlib
import logging

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from kernel_routes import ops
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.fusion import graph
from kernel_routes.layers.linear.layer import routed
from kernel_routes.layers.norm import layer
from kernel_routes.routes.norm_activation import check, model
from kernel_routes.weights.entry import Entry
from support.tensors import assert_same_bits, gaussian


class RMSNorm(nn.Module):
    def __init__(self, columns=16, dtype=torch.bfloat16, **attributes):
        super().__init__()
        self.weight = nn.Parameter(gaussian(columns, dtype=dtype), requires_grad=False)
        vars(self).update(variance_epsilon=1e-6, **attributes)

    def forward_native(self): ...


class ForwardRMSNorm(RMSNorm):
    def forward(self): ...


class GroupedRMSNorm(RMSNorm):
    def forward_native(self): ...


class SiluAndMul(nn.Module): ...


class GeluAndMul(nn.Module):
    approximate = "none"


def in_an_engine(**modules):
    root, log = nn.ModuleDict(modules), logging.getLogger("route")
    loaded = LoadedModel(root, False, False, 0, 0, contextlib.nullcontext, log)
    classes = model.LayerClasses(nn.Linear, RMSNorm, (), SiluAndMul, GeluAndMul)
    return loaded, model.Engine(classes, lambda found: None)


def attach(**modules):
    return model.NormActivation(*in_an_engine(**modules))


def test_the_self_check_takes_no_layer_so_that_a_failure_leaves_none():
    modules = {"norm": RMSNorm(), "act_fn": SiluAndMul(), "declined": GeluAndMul()}
    found = model.self_tests(*in_an_engine(**modules))
    assert [self_test.arguments for self_test in found] == [
        (16, torch.bfloat16, False),
        (torch.bfloat16, False),
    ]
    assert not any(map(layer.find, modules.values()))


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (RMSNorm(dtype=torch.float32), "its weight is float32"),
        (RMSNorm(has_weight=False), "no weight"),
        (RMSNorm(variance_size_override=8), "part of a row"),
        (RMSNorm(32776), "over 32768 columns"),
        (GroupedRMSNorm(), "GroupedRMSNorm has a forward of its own"),
        (ForwardRMSNorm(), "ForwardRMSNorm has a forward of its own"),
        (nn.RMSNorm(16), "RMSNorm has a forward of its own"),
        (GeluAndMul(), "not the tanh form"),
        (nn.ModuleDict({"visual": RMSNorm()}), "encoder"),
    ],
)
def test_a_layer_that_it_cannot_serve_is_left_with_its_reason(module, reason):
    report = attach(served=RMSNorm(), other=module).report()
    assert list(report.calls) == ["served"]
    assert [reason in text for text in report.declined.values()] == [True]


def test_a_layer_that_a_step_has_passed_by_is_not_reported_as_served():
    modules = {"called": RMSNorm(), "fused": RMSNorm()}
    running = attach(**modules)
    layer.forward(None, modules["called"], gaussian(3, 16))
    report = running.report()
    assert (report.calls, list(report.declined)) == ({"called": 1}, ["fused"])
    layer.forward(None, modules["fused"], gaussian(3, 16))
    assert running.report().declined == {}


def test_a_declined_layers_calls_go_to_the_engine_without_a_failed_look_up(monkeypatch):
    attach(declined=(norm := RMSNorm(has_weight=False)))
    with monkeypatch.context() as patched:
        patched.setattr(nn.Module, "__getattr__", lambda _, name: pytest.fail(name))
        assert layer.forward(lambda module, x: (module, x), norm, 1) == (norm, 1)


def test_only_what_feeds_a_quantized_layer_is_left_for_that():
    def block(dtype):
        linear = nn.Linear(16, 16).to(dtype)
        attention = nn.ModuleDict({"qkv": linear, "q_norm": RMSNorm()})
        mlp = nn.ModuleDict({"act_fn": nn.Sequential(SiluAndMul()), "down": linear})
        return nn.ModuleDict({"norm": RMSNorm(), "self_attn": attention, "mlp": mlp})

    layers = nn.ModuleList(map(block, (torch.float8_e4m3fn, torch.bfloat16)))
    report = attach(layers=layers, norm=RMSNorm()).report()
    left = "layers.0.norm", "layers.0.mlp.act_fn.0"
    assert report.declined == dict.fromkeys(left, model.QUANTIZED)
    assert len(report.calls) == 5


@pytest.mark.parametrize(
    ("routes", "left"),
    [("auto", ["plain.norm"]), ("auto,norm-activation", []), ("auto,on-policy", [])],
)
def test_auto_takes_only_layers_beside_packed_weights(routes, left, monkeypatch):
    def block():
        return nn.ModuleDict({"norm": RMSNorm(), "qkv": nn.Linear(16, 16).bfloat16()})

    monkeypatch.setenv("KERNEL_ROUTES", routes)
    served = block()
    routed(served.qkv).entry = Entry("qkv", served.qkv)
    report = attach(served=served, plain=block(), norm=RMSNorm()).report()
    assert report.declined == dict.fromkeys(left, model.NOTHING_PACKED)
    assert len(report.calls) == 3 - len(left)


@pytest.mark.parametrize(
    ("routes", "is_norm", "has_graphs", "reason"),
    [
        ("auto", True, False, model.NO_GRAPHS),
        ("auto", True, True, None),
        ("auto", False, False, None),
        ("auto,norm-activation", True, False, None),
    ],
)
def test_with_no_graphs_auto_leaves_the_norms(routes, is_norm, has_graphs, reason, monkeypatch):
    monkeypatch.setenv("KERNEL_ROUTES", routes)
    found = model.Found("layer", None, None, is_norm)
    assert model.host_time_reason(found, has_graphs=has_graphs) == reason


def test_a_call_that_it_cannot_serve_goes_to_the_engine():
    norm, x = RMSNorm(), gaussian(3, 16)
    running = attach(norm=norm)

    def call(*args, **kwargs):
        return layer.forward(lambda *_, **__: "stock", norm, *args, **kwargs)

    assert call(x.float()) == call(x, x.float()) == call(x[:, :8]) == call(x, x[:1]) == "stock"
    assert call(x, x, None, norm) == call(x, quant_linear=norm) == call(x, backend=1) == "stock"
    assert running.report().calls == {"norm": 0}
    found = call(x, x, post_residual_addition=x.flip(0))
    for pair in zip(found, ops.rms_norm(x, norm.weight, 1e-6, x + x.flip(0)), strict=True):
        assert_same_bits(*pair)
    assert running.report().calls == {"norm": 1}


def test_a_traced_add_moves_into_its_norm_only_where_no_bit_can_change():
    running, norms = attach(norm=(module := RMSNorm())), []
    norm = layer.find(module).forward

    def function(x, y):
        total = x + y
        outs = [norm(total), norm(total + y[0]), norm(total + 1)]  # Then a broadcast, a scalar.
        doubled = total + y
        doubled.mul_(2)
        return *outs, norm(doubled), total

    def backend(traced, _):
        graph.fuse_adds(traced)
        norms.extend(traced.graph.find_nodes(op="call_function", target=layer.NORM_OP))
        return traced

    x, y = gaussian(5, 16), gaussian(5, 16, seed=1)
    found = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)(x, y)
    for pair in zip(found, function(x, y), strict=True):
        assert_same_bits(*pair)
    assert [node.args[2] is not None for node in norms] == [True, False, False, False]
    assert running.report().calls == {"norm": 8}


def test_the_check_notices_a_norm_that_depends_on_the_batch(monkeypatch):
    real = ops.rms_norm
    monkeypatch.setattr(ops, "rms_norm", lambda x, *a, **k: real(x + len(x) / 100, *a, **k))
    assert not any(finding.passed for finding in check.check(torch.device("cpu")))
