import subprocess

import pytest

from engine_harness.process import find_python

pytestmark = pytest.mark.parametrize("engine", ["vllm"], indirect=True)


def test_the_demo_serves_over_http_and_prints_the_report(engine, smollm2):
    command = [find_python(engine), "-m", "engine_harness.demo"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for expected in ("Paris", "layers run", "bits a weight", "The server has stopped"):
        assert expected in result.stdout


def test_one_compile_cache_serves_the_route_off_on_off_and_on(start, tiny, tmp_path):
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    for turn, routes in enumerate(["off", "packed-linear"] * 2):
        with start(tiny, routes, variables, skip_tokenizer_init=True, **options) as server:
            before = server.call("reports")
            server.call("log_probabilities", [list(range(1, 70))], 3)
            after = server.call("reports")
            assert ("Directly load" in server.log) == (turn >= 2), server.log
        if routes == "off":
            assert after == []
            continue
        # Compiled at 128 tokens; the prompt takes the stock path and two decode steps do not.
        old, new = (reports[0]["routes"]["packed-linear"]["calls"] for reports in (before, after))
        assert sorted(new[name] - old[name] for name in new) == [2, 2, 2, 2, 3]
