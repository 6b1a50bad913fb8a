"""Real engines, each in a process of its own: on the GPU if there is one, and else on the CPU."""

import os

import pytest

pytest.importorskip("torch")

from engine_harness import checkpoints, settings
from engine_harness.launch import ForkServer, find_python, other_release
from engine_harness.process import EngineProcess


@pytest.fixture(scope="session", params=["vllm", "sglang"])
def engine(request):
    if find_python(request.param) is None:
        if os.environ.get("CI"):
            pytest.fail(f"{request.param} is not installed")
        pytest.skip(f"{request.param} is not installed; `make test` installs it")
    return request.param


@pytest.fixture(scope="session")
def forks(engine, gpu, pytestconfig):
    """What the engine's launches are forked from, or None if each is to import it anew."""
    if gpu or other_release(engine) or pytestconfig.getoption("fresh_starts"):
        yield None
    else:
        with ForkServer(engine) as server:
            yield server


@pytest.fixture(scope="session")
def start(engine, gpu, forks):
    def start_engine(model, routes, variables=(), layers=None, forks=forks, **arguments):
        variables = {"KERNEL_ROUTES": routes, **dict(variables)}
        if arguments.get("tp_size", 1) * arguments.get("pp_size", 1) > 1 and not gpu:
            variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(
                map(str, (sorted(os.sched_getaffinity(0)) * 2)[:2])
            )
        arguments = settings.small_server(engine, gpu=gpu) | arguments
        return EngineProcess(
            engine, model, arguments, variables, gpu=gpu, layers=layers, forks=forks
        )

    return start_engine


@pytest.fixture(scope="session")
def size(gpu):
    return checkpoints.SMALL if gpu else checkpoints.TINY


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, size):
    return checkpoints.write_qwen(tmp_path_factory.mktemp("tiny"), size, seed=0)


@pytest.fixture(scope="session")
def layers(start, tiny):
    """A process that builds single layers of models that are too large to serve."""
    with start(tiny, "aux-gemv-exact", layers="v4") as process:
        yield process
