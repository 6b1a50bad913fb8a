"""Each engine's own DeepSeek V4 layers: eagerly on the CPU, and in graphs on streams on a GPU."""

import pytest
import torch

from engine_harness.layers.v4.model import gaussian
from kernel_routes.ops import pack_fp13, unpack
from support.tensors import assert_same_bits, exact_linear, relative_error

C4 = 0
C128 = 1
ROUTES = ["aux-gemv-split", "aux-gemv-exact", "aux-gemv-packed", "aux-gemv-fp13"]


def run(layers, index, tokens, seed=0):
    """The main projection's output, then the auxiliary ones."""
    found = layers.call("run", index, tokens, seed)
    assert all(is_dense for _, is_dense, _ in found[1:])
    return [torch.from_numpy(out).to(getattr(torch, dtype[6:])) for dtype, _, out in found]


def assert_accurate(outputs, index, seed=0, weights_seed=0, route=""):
    x = gaussian("x", seed, len(outputs[0]), scale=1)
    rows = (2048, 512, 64) if index == C4 else (1024,)
    for position, (out, count) in enumerate(zip(outputs[1:], rows, strict=True), start=1):
        weight = gaussian(f"{index}.{position}", weights_seed, count)
        weight = unpack(pack_fp13(weight)) if route.endswith("fp13") else weight
        assert out.dtype == (torch.bfloat16 if count == 64 else torch.float32)
        assert relative_error(out, exact_linear(x, weight)) < (2**-8 if count == 64 else 2e-6)


def calls(layers, route):
    return list(layers.call("report")["routes"][route]["calls"].values())


def test_every_route_is_reached_and_the_lossless_ones_agree(layers):
    cases = [(index, tokens, seed) for index in (C4, C128) for tokens in (1, 16) for seed in (0, 1)]
    results = {}
    for route in ("off", *ROUTES):
        layers.call("start", route)
        results[route] = [run(layers, *case) for case in cases]
        if route != "off":
            assert calls(layers, route) == [4, 4, 4, 4]  # On a GPU: two warm-ups, two captures.
    for route in ROUTES:
        for i, (index, _, seed) in enumerate(cases):
            outputs = results[route][i]
            assert_accurate(outputs, index, seed, route=route)
            assert_same_bits(outputs[0], results["off"][i][0])
            for out, control in zip(outputs, results["aux-gemv-split"][i], strict=True):
                if route != "aux-gemv-fp13":
                    assert_same_bits(out, control)


def test_a_large_batch_takes_the_stock_path(layers):
    layers.call("start", "aux-gemv-packed")
    assert len(run(layers, C4, 17)) == 4
    assert calls(layers, "aux-gemv-packed") == [0, 0, 0, 0]


@pytest.mark.parametrize("route", ["aux-gemv-packed", "aux-gemv-fp13"])
def test_an_update_refreshes_the_copies(layers, route):
    layers.call("start", route)
    run(layers, C4, 2)
    layers.call("update", 1)
    assert_accurate(run(layers, C4, 2), C4, weights_seed=1, route=route)
    found = layers.call("report")["routes"][route]
    assert found["unpacked"] == {}
    assert found["extra_bytes"] > 0


def test_beside_packed_linear_each_layer_has_one_owner(layers):
    layers.call("start", "packed-linear,aux-gemv-packed")
    assert_accurate(run(layers, C4, 1), C4)
    found = layers.call("report")["routes"]
    auxiliary = found["aux-gemv-packed"]
    linear = found["packed-linear"]
    assert len(auxiliary["calls"]) == 4
    for name in auxiliary["calls"]:
        assert name not in linear["calls"]
        assert linear["declined"][name] == "aux-gemv-packed serves it"
    assert sum(linear["calls"].values()) > 0
