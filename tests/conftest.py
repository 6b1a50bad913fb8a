import importlib.util
import os

import pytest

from kernel_routes import envs

HAS_TORCH = importlib.util.find_spec("torch") is not None


def has_gpu():
    return HAS_TORCH and importlib.import_module("torch").cuda.is_available()


def pytest_addoption(parser):
    parser.addoption(
        "--fresh-starts",
        action="store_true",
        help="start every engine in new interpreters, as on a GPU, instead of forking it",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """An engine's tests share servers, so they stay in one worker."""
    for item in items:
        if "engine" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.callspec.params["engine"]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")
    if HAS_TORCH:  # A test draws the same values, whichever tests its worker ran before.
        importlib.import_module("torch").manual_seed(0)


@pytest.fixture(autouse=True)
def no_routes_from_the_shell(monkeypatch):
    for variable in envs.REGISTRY:
        if variable is not envs.CACHE_DIR:
            monkeypatch.delenv(variable.name, raising=False)


@pytest.fixture(scope="session")
def gpu():
    return has_gpu()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small trained model. TEST_MODEL names a copy, for offline machines."""
    if folder := os.environ.get("TEST_MODEL"):
        return folder
    trained_model = pytest.importorskip("engine_harness.trained_model")
    try:
        return str(trained_model.download())
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"SmolLM2 could not be fetched: {error}")
