import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kernel_routes
from kernel_routes.engines import after_import, hooks
from kernel_routes.errors import RouteError


def python(code, **variables):
    environment = {**os.environ, "PYTHONPATH": str(Path(kernel_routes.__file__).parents[1])}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def test_with_no_variable_set_nothing_heavy_is_imported():
    result = python(
        "import sys\n"
        "from kernel_routes.engines import sglang, vllm\n"
        "from kernel_routes.cli import main\n"
        "vllm.register(), sglang.register(), main(['explain'])\n"
        "print({'torch', 'vllm', 'sglang'} & set(sys.modules))"
    )
    assert result.stdout.endswith("set()\n"), result.stderr


def test_sglang_gets_the_one_exception_that_it_does_not_swallow():
    result = python(
        "from kernel_routes.engines.sglang import register\n"
        "try: register()\n"
        "except Exception: pass",
        KERNEL_ROUTES="packed-liner",
    )
    assert result.returncode == 1
    assert "Did you mean packed-linear?" in result.stderr


def double(original, *args):
    return 2 * original(*args)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package that nothing has imported yet."""
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "__init__.py").touch()
    (tmp_path / "toy" / "layer.py").write_text("class Layer:\n def apply(self, x): return x")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(after_import, "_waiting", {})
    yield
    for name in ("toy", "toy.layer"):
        sys.modules.pop(name, None)


def test_a_hook_waits_for_the_import_and_is_never_applied_twice(package):
    hook = hooks.Hook("toy.layer:Layer.apply", double, ("x",))
    for _ in range(2):
        hooks.install_on_import(hook, required=True)
    assert "toy" not in sys.modules
    layer = importlib.import_module("toy.layer").Layer()
    assert layer.apply(3) == 6
    hooks.install(hook)
    assert layer.apply(3) == 6


@pytest.mark.parametrize(
    ("target", "parameters", "message"),
    [
        ("toy.gone:Layer.apply", (), "no hook target toy.gone:Layer.apply"),
        ("toy.layer:Layer.gone", (), "no hook target toy.layer:Layer.gone"),
        ("toy.layer:Layer.apply", ("layer", "x"), r"takes \(x\)"),
    ],
)
def test_a_target_that_does_not_fit_is_named(package, target, parameters, message):
    hook = hooks.Hook(target, double, parameters)
    hooks.install_on_import(hook, required=False)
    assert importlib.import_module("toy.layer").Layer().apply(3) == 3
    with pytest.raises(RouteError, match=message):
        hooks.install(hook)
    with pytest.raises(RouteError, match=message):
        hooks.install_on_import(hook, required=True)
