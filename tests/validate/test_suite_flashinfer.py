"""FlashInfer runs only on a GPU, so here its adapters call a spy with the package's signature."""

import importlib.util
import inspect
import os
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.tools import signatures
from kernel_routes.validate.suite.definitions import gdn
from kernel_routes.validate.trace.writer import Random

if not os.environ.get("CI") and importlib.util.find_spec("flashinfer") is None:
    pytest.skip("flashinfer-python is not installed", allow_module_level=True)


def call_adapter(family, target, state_parameter, monkeypatch):
    """The definition's inputs, and what FlashInfer was given. The spy overwrites its state."""
    signature, given = inspect.Signature(signatures.parameters(target)), {}

    def spy(*args, **kwargs):
        given.update(signature.bind(*args, **kwargs).arguments)
        given["state before"] = given[state_parameter].clone()
        return given["v"], given[state_parameter].fill_(7)

    module, _, function = target.partition(":")
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{function: spy}))
    *_, (_, values) = family.workloads(False)
    inputs = {
        name: torch.randn(value.shape).to(argument.dtype) if isinstance(value, Random) else value
        for (name, argument), value in zip(family.inputs.items(), values, strict=True)
    }
    pool = next(value for name, value in inputs.items() if name.startswith("initial_state"))
    before = pool.clone()
    (adapter,) = (s.function for s in family.solutions if s.name == "flashinfer")
    out, state = adapter(*inputs.values())

    assert torch.equal(pool, before)
    assert torch.equal(given["state before"], pool[inputs["initial_state_indices"]])
    assert given["scale"] == inputs["scale"] != 128**-0.5
    assert torch.equal(out, inputs["v"])
    assert (state == 7).all()
    return inputs, given


def test_decode(monkeypatch):
    target = "flashinfer.gdn_decode:gated_delta_rule_decode_pretranspose"
    inputs, given = call_adapter(gdn.DECODE, target, "state", monkeypatch)
    for name in ("q", "k", "v", "a", "b"):
        assert torch.equal(given[name], inputs[name][:, None])
    for name in ("A_log", "dt_bias"):
        assert torch.equal(given[name], inputs[name])
    assert given["use_qk_l2norm"]


def test_prefill(monkeypatch):
    target = "flashinfer.gdn_prefill:chunk_gated_delta_rule"
    inputs, given = call_adapter(gdn.PREFILL, target, "initial_state", monkeypatch)
    for name in ("q", "k", "v", "beta", "cu_seqlens"):
        assert torch.equal(given[name], inputs[name])
    assert torch.equal(given["g"], inputs["g"].exp())
    assert given["output_final_state"]
    assert given["use_qk_l2norm_in_kernel"]
