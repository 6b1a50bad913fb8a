import subprocess

import pytest

from engine_harness import settings
from engine_harness.launch import EngineStoppedError, find_python
from support.estimates import assert_foreseen

LOAD_PLUGINS = {
    "vllm": "from vllm.plugins import load_general_plugins as load",
    "sglang": "from sglang.srt.plugins import load_plugins as load",
}
LINEAR = {
    "vllm": "vllm.model_executor.layers.linear",
    "sglang": "sglang.srt.layers.quantization.unquant",
}


@pytest.mark.full
def test_a_misspelt_flag_stops_the_engine(start, tiny):
    stops = pytest.raises(EngineStoppedError, match=r"Did you mean packed-linear\?")
    with start(tiny, "packed-liner") as server, stops:
        server.call("reports")


def test_a_misspelt_flag_escapes_the_plugin_loader(layers):
    assert "Did you mean packed-linear?" in layers.call(
        "refusal", {"KERNEL_ROUTES": "packed-liner"}
    )


def test_two_routes_for_one_slot_escape_the_plugin_loader(layers):
    variables = {"KERNEL_ROUTES": "aux-gemv-exact", "VLLM_SM70_DSV4_FP13_GEMV": "1"}
    message = "aux-gemv-exact (set by KERNEL_ROUTES) and aux-gemv-fp13 (set by VLLM_SM70_DSV4"
    assert message in layers.call("refusal", variables)


@pytest.mark.full
def test_registering_twice_hooks_once_and_leaves_cuda_alone(engine, gpu, tmp_path):
    code = (
        f"{LOAD_PLUGINS[engine]}; load()\n"
        f"from kernel_routes.engines.{engine} import register; register()\n"
        "import torch; touched = torch.cuda.is_initialized()\n"
        f"from {LINEAR[engine]} import UnquantizedLinearMethod as method; register()\n"
        "print(len(method.apply._kernel_routes_wrappers), touched)"
    )
    environment = settings.environment(engine, tmp_path, gpu=gpu) | {"KERNEL_ROUTES": "auto"}
    command = [find_python(engine), "-c", code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.endswith("1 False\n"), result.stderr[-3000:]


@pytest.mark.full
def test_a_trained_model_says_the_same_with_the_route_on_and_off(start, smollm2):
    """The routed server is never forked, so that its workers must load the plugin themselves."""
    prompt = "The capital of France is"
    with start(smollm2, "packed-linear", forks=None) as routed, start(smollm2, "off") as stock:
        texts = [server.call("complete", prompt, 4) for server in (stock, routed)]
        assert "Paris" in texts[0]
        assert texts[1] == texts[0]

        assert stock.call("reports") == []
        assert "kernel-routes" not in stock.log
        (report,) = routed.call("reports")
        found = report["routes"]["packed-linear"]
        assert len(found["calls"]) + len(found["declined"]) == 4 * 30 + 1
        assert found["declined"] == {} or report["arch"] != "cpu"
        assert found["kept"] == {}
        assert_foreseen(report, smollm2)
        assert min(found["calls"].values()) > 0
        assert f"packed-linear  {len(found['calls'])} of {len(found['calls'])}" in routed.log
