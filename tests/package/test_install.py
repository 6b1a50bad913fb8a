"""Installs the project as users do, and runs it away from the checkout."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytest.importorskip("torch")
pytest.importorskip("build")
pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and NVRTC")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def copy(tmp_path):
    """The working tree as a repository of its own."""
    folder = tmp_path / "copy"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=folder)
    return folder


def wheel_from_sdist(copy):
    run(sys.executable, "-m", "build", cwd=copy)
    (wheel,) = (copy / "dist").glob("*-py3-none-any.whl")
    return wheel


def git_url(copy):
    return f"git+file://{copy}"


@pytest.mark.parametrize(
    "source", [wheel_from_sdist, pytest.param(git_url, marks=pytest.mark.full)]
)
def test_an_install_works_outside_the_checkout(source, copy, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source(copy))
    shutil.rmtree(copy)
    variables = {"PYTHONPATH": str(site), "KERNEL_ROUTES": "auto", "KERNEL_ROUTES_CACHE_DIR": "off"}
    options = {"cwd": tmp_path, "env": {**os.environ, **variables}}

    explained = json.loads(run(site / "bin" / "kernel-routes", "explain", "--json", **options))
    assert "packed-linear" in explained["active"]
    code = (
        "from kernel_routes.cuda import compiler\n"
        "from kernel_routes.kernels.gemm import reduce_partials\n"
        "compiler.compile_kernel(reduce_partials.kernel_spec(2, fp16=False), 90)\n"
        "print(compiler.KERNEL_DIR)"
    )
    assert Path(run(sys.executable, "-c", code, **options).strip()).is_relative_to(site)

    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    groups = {entry.group for entry in distribution.entry_points}
    assert groups == {
        "console_scripts",
        "vllm.general_plugins",
        "sglang.srt.plugins",
        "verl.plugins",
    }
    pins = [r for r in distribution.requires if set(r.partition(";")[0]) & set("<=>~")]
    assert [pin.partition("[")[0] for pin in pins] == ["lm-eval"]  # No engine depends on it.
