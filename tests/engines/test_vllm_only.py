import subprocess

import pytest

from engine_harness import checkpoints, settings
from engine_harness.launch import find_python

pytestmark = pytest.mark.parametrize("engine", ["vllm"], indirect=True)


def test_the_demo_serves_over_http_and_prints_the_report(engine, smollm2):
    command = [find_python(engine), "-m", "engine_harness.demo"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for expected in ("Paris", "layers run", "bits a weight", "The server has stopped"):
        assert expected in result.stdout


@pytest.mark.full
def test_one_compile_cache_serves_the_route_on_off_and_on(start, size, tmp_path):
    # vLLM caches only its own models' graphs, and it runs Qwen2 through Transformers.
    size = size | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    tiny = checkpoints.write_qwen(tmp_path / "model", size, seed=0)
    other = checkpoints.write_qwen(tmp_path / "other", size, seed=1)
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
    variables["VLLM_RELOAD_MODE"] = "direct"  # The other tests reload layer by layer.
    ask = "log_probabilities", [list(range(1, 70))], 3
    compilation = {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    options = {"enforce_eager": False, "compilation_config": compilation}
    for turn, routes in enumerate(["packed-linear", "off", "packed-linear"]):
        with start(tiny, routes, variables, skip_tokenizer_init=True, **options) as server:
            before = server.call("reports")
            cold = server.call(*ask)
            after = server.call("reports")
            if turn == 2:
                for weights in (other, tiny):
                    server.call("update_from_disk", str(weights))
                    assert (server.call(*ask) == cold) == (weights == tiny)
            assert ("Directly load" in server.log) == (turn == 2), server.log
        if routes == "off":
            assert after == []
            continue
        # Compiled at 128 tokens. The prompt and two decode steps each reach the op.
        old, new = (reports[0]["routes"]["packed-linear"]["calls"] for reports in (before, after))
        assert sorted(new[name] - old[name] for name in new) == [3] * 5


def test_the_forks_variables_are_left_to_an_engine_that_defines_them(engine, gpu, tmp_path):
    code = (
        "from vllm.envs import environment_variables as table\n"
        "from kernel_routes import routes\n"
        "from kernel_routes.engines import registration, vllm\n"
        "def show():\n"
        "    vllm.register()\n"
        "    selection = routes.select(registration.target('vllm'))\n"
        "    print('active:', [route.name for route in selection.active])\n"
        "show(), show(), print(table['VLLM_SM70_DSV4_FP13_GEMV']())\n"
        "table['VLLM_SM70_DSV4_FP13_GEMV'] = lambda: True\n"
        "show()"
    )
    environment = settings.environment(engine, tmp_path, gpu=gpu)
    environment["VLLM_SM70_DSV4_FP13_GEMV"] = "yes"
    command = [find_python(engine), "-c", code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "active: ['aux-gemv-fp13']\n" * 2 + "yes\n" in result.stdout, result.stderr
    assert result.stdout.endswith("active: []\n")
    assert "defines VLLM_SM70_DSV4_FP13_GEMV itself" in result.stdout + result.stderr
