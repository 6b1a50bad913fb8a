"""The routes' own decisions, on plain torch layers. tests/engines covers the hooks."""

import contextlib
import logging

import pytest

torch = pytest.importorskip("torch")

from kernel_routes.engines import report
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.ops import pack_fp13, plain_linear, unpack
from kernel_routes.routes.aux_gemv import model as aux_gemv
from support.tensors import assert_same_bits, gaussian

X = gaussian(2, 256, dtype=torch.float16)
CAST = gaussian(64, 256, scale=0.02).half()
NATIVE = gaussian(64, 256, dtype=torch.float16)


def attach(route, weight, **attributes):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    vars(module).update(attributes)
    loaded = LoadedModel(None, False, False, 2**30, 0, contextlib.nullcontext, logging.getLogger())
    running = aux_gemv.AuxGemv(route, loaded, [aux_gemv.Site({"0.weights_proj": module})])
    running.store = loaded.store
    return running, module


def run(module):
    projection = aux_gemv.find(module, X)
    return aux_gemv.launch([projection], X)[projection]


@pytest.mark.parametrize(
    ("route", "reason"),
    [("aux-gemv-packed", "not cast from BF16"), ("aux-gemv-fp13", "would lose a bit")],
)
def test_native_fp16_runs_exact_with_the_reason_reported(route, reason):
    running, module = attach(route, NATIVE)
    assert_same_bits(run(module), plain_linear(X, NATIVE))
    (line,) = [
        s for s in report.render("", {route: running.report()}, {}).split("\n") if reason in s
    ]
    assert "read unpacked" in line


def test_a_few_rows_do_not_shrink_for_their_padding():
    running, _ = attach("aux-gemv-packed", CAST[:8].clone())
    (reason,) = running.report().unpacked.values()
    assert reason == "it would not shrink: it is padded to tiles"


def test_fp13_follows_updates_into_and_out_of_refusal(caplog):
    running, module = attach("aux-gemv-fp13", NATIVE)
    for weight, expected in ((CAST, unpack(pack_fp13(CAST))), (NATIVE, NATIVE)):
        module.weight.data.copy_(weight)
        assert_same_bits(run(module), plain_linear(X, weight))  # Stale, so exact.
        running.store.refresh()
        assert_same_bits(unpack(aux_gemv.find(module, X).weight()), expected)
        assert bool(running.report().unpacked) == (weight is NATIVE)
    assert caplog.text.count("would lose a bit") == 1


@pytest.mark.parametrize(
    ("weight", "attributes", "reason"),
    [
        (CAST.to(torch.float8_e4m3fn), {}, "not all bfloat16"),
        (CAST.T, {}, "rearranged"),
        (CAST, {"base_layer": None}, "LoRA"),
    ],
)
def test_what_it_cannot_serve_stays_with_the_engine(weight, attributes, reason):
    running, module = attach("aux-gemv-exact", weight, **attributes)
    assert reason in running.report().declined["0.weights_proj"]
    assert aux_gemv.find(module, X) is None
