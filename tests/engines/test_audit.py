import importlib.util
import sys

import pytest

from kernel_routes import selection
from kernel_routes.cli import main
from kernel_routes.engines import hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.errors import RouteError
from kernel_routes.tools import audit
from kernel_routes.validate.suite import FAMILIES
from kernel_routes.validate.suite.sites import Site

_AUX_GEMV = {
    "vllm": "vllm.models.deepseek_v4.attention.DeepseekV4Attention._run_parallel_input_projections",
    "sglang": "sglang.srt.layers.attention.dsv4.compressor.Compressor._compute_wkv_gate",
}
_DEFINITIONS = {
    "vllm": {"moe_routing": audit.NATIVE, "sparse_mla": audit.NATIVE, "qsa_topk": audit.ADAPTER},
    "sglang": {
        "qsa_topk": audit.NATIVE,
        "sparse_gqa": audit.NATIVE,
        "sparse_gqa_cached": audit.NATIVE,
        "audio_attention": audit.NATIVE,
        "neighbourhood_attention": audit.RESHAPE,
        "linear_small_batch": audit.ADAPTER,
    },
}


@pytest.fixture(scope="module")
def auditor(engine, start, tiny, gpu, request):
    """The audit imports vLLM's CPU worker, after which that process can capture no CUDA graph."""
    if not gpu:
        yield request.getfixturevalue("layers")
        return
    with start(tiny, "aux-gemv-exact", layers="v4") as process:
        yield process


def test_the_pinned_engine_fits(auditor, engine):
    status, report = auditor.call("audit", {})
    fits = [fit for fit in report["results"] if fit["kind"] == "hook"]
    assert [fit for fit in fits if fit["verdict"] != audit.NATIVE] == []
    assert (status, report["passed"]) == (0, True)
    names = {"lifecycle", "recording", "shard-projections", *selection.families()}
    assert {fit["name"] for fit in fits} == names
    found = {fit["name"]: fit for fit in report["results"] if fit["kind"] == "definition"}
    assert list(found) == [family.name for family in FAMILIES]
    assert [f for f in found.values() if f["target"] and f["verdict"] == audit.MISSING] == []
    assert {name: found[name]["verdict"] for name in _DEFINITIONS[engine]} == _DEFINITIONS[engine]


@pytest.mark.parametrize("parameters", ["self, positions, {x}", "self, {x}, positions=None"])
def test_a_changed_signature_fails_the_audit(auditor, engine, parameters):
    parameters = parameters.format(x="hidden_states" if engine == "vllm" else "x")
    status, report = auditor.call("audit", {_AUX_GEMV[engine]: parameters})
    (broken,) = (fit for fit in report["results"] if fit["is_broken"])
    assert (status, broken["name"], broken["verdict"]) == (1, "aux-gemv", audit.ADAPTER)
    assert "positions" in broken["detail"]


def test_with_no_engine_it_says_so(capsys):
    if any(map(importlib.util.find_spec, selection.ENGINES)):
        pytest.skip("an engine is installed")
    assert main(["audit"]) == 2
    assert "Neither vLLM nor SGLang is installed" in capsys.readouterr().err


@pytest.fixture
def kernel_module(tmp_path, monkeypatch):
    (tmp_path / "audited").mkdir()
    (tmp_path / "audited" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "audited" / "kernel.py"
    for name in ("audited", "audited.kernel"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("source", "site", "verdict", "detail"),
    [
        ("def f(q, k, causal=False)", {}, audit.NATIVE, ""),
        ("def f(query, k, d)", {"names": {"q": "query"}, "implied": ("d",)}, audit.NATIVE, ""),
        ("def f(q, k)", {"reshape": "heads first"}, audit.RESHAPE, "heads first"),
        ("def f(k, q)", {"reshape": "heads first"}, audit.ADAPTER, "its order is k, q"),
        ("def f(q, k, *, gate)", {}, audit.ADAPTER, "it also needs gate"),
        ("def f(q)", {}, audit.ADAPTER, "it takes no k"),
        ("def g(q, k)", {}, audit.MISSING, "audited.kernel defines no f"),
    ],
)
def test_a_definition_is_judged_by_the_source(kernel_module, source, site, verdict, detail):
    kernel_module.write_text(f"import a_gpu_library\nif True:\n  {source}: pass\n")
    assert audit.judge_site(["q", "k"], Site("audited.kernel:f", **site)) == (verdict, detail)


@pytest.mark.parametrize(
    ("source", "optional", "outcome"),
    [
        ("def f(x): return x\ndef old(x): return x", False, {"f": 2, "old": 1}),
        ("def old(x): return x", False, {"old": 2}),
        ("def f(y): return y\ndef old(x): return x", False, r"f takes \(y\)"),
        ("def g(x): return x", False, "no hook target audited.kernel:f"),
        ("def g(x): return x", True, {"g": 1}),
        ("def f(y): return y", True, r"f takes \(y\)"),
    ],
)
def test_only_a_missing_target_is_replaced_or_excused(kernel_module, source, optional, outcome):
    def double(original, x):
        return 2 * original(x)

    kernel_module.write_text(source)
    older = Hook("audited.kernel:old", double, ("x",))
    hook = Hook("audited.kernel:f", double, ("x",), optional=optional, older=older)
    if isinstance(outcome, str):
        with pytest.raises(RouteError, match=outcome):
            hooks.install(hook)
    else:
        hooks.install(hook)
        module = importlib.import_module("audited.kernel")
        assert {name: getattr(module, name)(1) for name in outcome} == outcome


def test_a_hook_whose_module_fails_to_import_is_missing(kernel_module):
    kernel_module.write_text("raise OSError('no driver')")
    verdict, detail = audit.judge_hook(Hook("audited.kernel:f", lambda original: None))
    assert verdict == audit.MISSING
    assert "no driver" in detail
