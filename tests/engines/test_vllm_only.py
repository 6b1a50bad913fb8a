import re
import subprocess

import pytest

from engine_harness import checkpoints, settings
from engine_harness.http_server import HttpServer
from engine_harness.launch import find_python

pytestmark = pytest.mark.parametrize("engine", ["vllm"], indirect=True)
LABELS = '{rank="0",replica="0",route="packed-linear"}'


@pytest.mark.full
def test_the_demo_serves_over_http_and_prints_the_report(engine, smollm2):
    command = [find_python(engine), "-m", "engine_harness.demo"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for expected in ("Paris", "layers run", "bits a weight", "The server has stopped"):
        assert expected in result.stdout
    served = re.search(r"packed-linear +\d+ of (\d+)", result.stdout)[1]
    assert f"kernel_routes_layers_served{LABELS} {served}.0" in result.stdout


@pytest.mark.full
def test_metrics_follow_an_update(engine, gpu, forks, tiny):
    options = {"variables": {"VLLM_SERVER_DEV_MODE": "1"}, "skip_tokenizer_init": True}
    with HttpServer(engine, tiny, "packed-linear", gpu=gpu, forks=forks, **options) as server:
        server.wait()
        assert f"kernel_routes_weight_updates{LABELS} 0.0" in server.metrics()
        server.post("/collective_rpc", {"method": "reload_weights"})
        assert f"kernel_routes_weight_updates{LABELS} 1.0" in server.metrics()


@pytest.fixture
def qwen3(size, tmp_path):
    """vLLM caches only its own models' graphs, and it runs Qwen2 through Transformers."""
    size = size | checkpoints.QWEN3
    return [checkpoints.write_qwen(tmp_path / str(seed), size, seed) for seed in (0, 1)]


@pytest.fixture
def start_compiled(start, qwen3, tmp_path):
    def start_server(routes, **compilation):
        variables = {"VLLM_CACHE_ROOT": str(tmp_path), "HARNESS_GPU_COMPILE_MODE": "1"}
        variables["VLLM_RELOAD_MODE"] = "direct"  # The other tests reload layer by layer.
        compilation |= {"mode": 3, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
        options = {"enforce_eager": False, "compilation_config": compilation}
        return start(qwen3[0], routes, variables, skip_tokenizer_init=True, **options)

    return start_server


def ask(server):
    return server.call("log_probabilities", [list(range(1, 70))], 3)


def assert_each_step_reaches_the_op(server, route="packed-linear", layers=5):
    """Compiled at 128 tokens, then given a prompt and two decode steps."""
    before = server.call("reports")
    ask(server)
    old, new = (r[0]["routes"][route]["calls"] for r in (before, server.call("reports")))
    assert sorted(new[name] - old[name] for name in new) == [3] * layers


def assert_it_follows_updates(server, first, other):
    cold = ask(server)
    for weights in (other, first):
        server.call("update_from_disk", str(weights))
        assert (ask(server) == cold) == (weights == first)


def test_a_traced_model_reaches_the_op_and_follows_updates(start_compiled, qwen3, gpu):
    """Without Inductor, whose C++ takes a minute to build."""
    if gpu:
        pytest.skip("on a GPU, the other tests' servers are compiled")
    with start_compiled("packed-linear,norm-activation", backend="eager") as server:
        assert_each_step_reaches_the_op(server)
        assert_each_step_reaches_the_op(server, "norm-activation", 6)
        assert_it_follows_updates(server, *qwen3)
        assert "Dynamo bytecode transform" in server.log, server.log


@pytest.mark.full
def test_one_compile_cache_serves_the_route_on_off_and_on(start_compiled, qwen3):
    for turn, routes in enumerate(["packed-linear", "off", "packed-linear"]):
        with start_compiled(routes) as server:
            if routes == "off":
                ask(server)
                assert server.call("reports") == []
            else:
                assert_each_step_reaches_the_op(server)
            if turn == 2:
                assert_it_follows_updates(server, *qwen3)
            assert ("Directly load" in server.log) == (turn == 2), server.log


@pytest.mark.full
def test_a_forks_variables_are_left_to_it_and_paths_go_to_ray(engine, gpu, tmp_path):
    code = (
        "from vllm.envs import environment_variables as table\n"
        "from kernel_routes.selection import select\n"
        "from kernel_routes.engines import registration, vllm\n"
        "def show():\n"
        "    vllm.register()\n"
        "    selection = select(registration.target('vllm'))\n"
        "    print('active:', [route.name for route in selection.active])\n"
        "show(), show(), print(table['VLLM_SM70_DSV4_FP13_GEMV']())\n"
        "table['VLLM_SM70_DSV4_FP13_GEMV'] = lambda: True\n"
        "show()\n"
        "import os\n"
        "from vllm.envs import compile_factors\n"
        "from vllm.ray.ray_env import get_env_vars_to_copy\n"
        "paths, key = {'KERNEL_ROUTES_CACHE_DIR', 'KERNEL_ROUTES_RECORD'}, compile_factors()\n"
        "os.environ.update(dict.fromkeys(paths, '/elsewhere'))\n"
        "print('sent:', paths <= get_env_vars_to_copy(), 'keyed:', key != compile_factors())"
    )
    environment = settings.environment(engine, tmp_path, gpu=gpu)
    environment["VLLM_SM70_DSV4_FP13_GEMV"] = "yes"
    command = [find_python(engine), "-c", code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "active: ['aux-gemv-fp13']\n" * 2 + "yes\n" in result.stdout, result.stderr
    assert "active: []\n" in result.stdout
    assert result.stdout.endswith("sent: True keyed: False\n")
    assert "defines VLLM_SM70_DSV4_FP13_GEMV itself" in result.stdout + result.stderr
