import os
import subprocess
import sys
from pathlib import Path

import pytest

import kernel_routes
from kernel_routes.engines import hooks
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
def fraction(monkeypatch):
    from fractions import Fraction

    monkeypatch.setattr(Fraction, "limit_denominator", Fraction.limit_denominator)
    return Fraction(1, 3)


def test_a_hook_is_never_applied_twice(fraction):
    hook = hooks.Hook("fractions:Fraction.limit_denominator", double, ("max_denominator",))
    hooks.install([hook])
    hooks.install([hook])
    assert fraction.limit_denominator(9) == 2 * fraction


@pytest.mark.parametrize(
    ("target", "parameters", "message"),
    [
        ("no_such_module:A.b", (), "no hook target no_such_module:A.b"),
        ("fractions:Fraction.gone", (), "no hook target fractions:Fraction.gone"),
        ("fractions:Fraction.limit_denominator", ("x",), r"takes \(max_denominator\)"),
    ],
)
def test_a_target_that_does_not_fit_is_named_and_nothing_is_hooked(
    fraction, target, parameters, message
):
    good = hooks.Hook("fractions:Fraction.limit_denominator", double)
    with pytest.raises(RouteError, match=message):
        hooks.install([good, hooks.Hook(target, double, parameters)])
    assert fraction.limit_denominator(9) == fraction
