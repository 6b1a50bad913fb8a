"""Each engine's own GatedResidual: a site, and the final mixer."""

import pytest
import torch

from support.tensors import assert_same_bits, relative_error

BATCHES = [1, 17, 200] if torch.cuda.is_available() else [1, 17]


def run(layers, routes, invariant):
    outputs, report = layers.call("run_gated", routes, invariant, BATCHES)
    return [[torch.from_numpy(out) for out in batch] for batch in outputs], report["routes"]


@pytest.mark.parametrize("invariant", [False, True], ids=["default", "deterministic"])
def test_every_batch_reaches_the_ops_and_keeps_its_bits(layers, invariant):
    # The default mode's own kernels need the CuTe DSL, which not every machine has.
    stock, _ = run(layers, "off", invariant=True)
    routed, report = run(layers, "gated-residual", invariant)
    assert list(report["gated-residual"]["calls"].values()) == [len(BATCHES)] * 4
    for outputs in routed:
        for out, whole in zip(outputs, routed[-1], strict=True):
            assert_same_bits(out, whole[: len(out)])
    for out, expected in zip(routed[-1], stock[-1], strict=True):
        assert relative_error(out, expected.double()) < 2**-6


def test_beside_packed_linear_it_owns_the_projections(layers):
    _, report = run(layers, "packed-linear,gated-residual", invariant=False)
    assert report["packed-linear"]["calls"] == {}
    declined = list(report["packed-linear"]["declined"].values())
    assert declined == ["gated-residual serves it"] * 4
