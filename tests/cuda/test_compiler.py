"""The compiler's errors and its cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_routes.autotune.timer import READ_ALL
from kernel_routes.cuda import compiler
from kernel_routes.errors import RouteError

pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and NVRTC")

COMPILE = (
    "from kernel_routes.cuda.compiler import KernelSpec, cached_cubin; import hashlib;"
    f"print(hashlib.sha256(cached_cubin({READ_ALL!r}, 90)).hexdigest())"
)


def test_a_v100_user_under_cuda_13_is_told_what_to_install():
    if compiler.nvrtc_version() < (13, 0):
        pytest.skip("needs NVRTC 13")
    with pytest.raises(RouteError, match=r"V100.*cu126.*nvidia-cuda-nvrtc-cu12"):
        compiler.compile_kernel(READ_ALL, 70)


def test_a_gpu_newer_than_the_compiler_is_told_what_to_install():
    with pytest.raises(RouteError, match=r"cannot compile for sm_999.*pip install -U nvidia-cuda"):
        compiler.compile_kernel(READ_ALL, 999)


def test_a_compile_error_shows_the_log():
    with pytest.raises(RouteError, match="THREADS"):
        compiler.compile_kernel(compiler.KernelSpec("read_all", (), 1, 0), 90)


def test_eight_processes_share_a_cold_cache_with_no_toolkit_on_the_path(tmp_path):
    environment = {
        "PATH": "",
        "PYTHONPATH": str(Path(compiler.__file__).parents[2]),
        "KERNEL_ROUTES_CACHE_DIR": str(tmp_path),
    }
    processes = [
        subprocess.Popen([sys.executable, "-c", COMPILE], env=environment, stdout=subprocess.PIPE)
        for _ in range(8)
    ]
    digests = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 8
    assert len(digests) == len(list(tmp_path.iterdir())) == 1


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNEL_ROUTES_CACHE_DIR", str(tmp_path))
    calls = []
    compile_kernel = compiler.compile_kernel

    def record_and_compile(*arguments):
        calls.append(arguments)
        return compile_kernel(*arguments)

    monkeypatch.setattr(compiler, "compile_kernel", record_and_compile)
    return calls


def test_the_cache_is_keyed_by_architecture_and_source(compiles, monkeypatch):
    for arch in (90, 90, 80):
        compiler.cached_cubin(READ_ALL, arch)
    assert len(compiles) == 2
    edited = {**compiler.sources(), "types.cuh": compiler.sources()["types.cuh"] + b"\n"}
    monkeypatch.setattr(compiler, "sources", lambda: edited)
    compiler.cached_cubin(READ_ALL, 90)
    assert len(compiles) == 3


def test_a_truncated_entry_is_rebuilt(compiles, tmp_path):
    cubin = compiler.cached_cubin(READ_ALL, 90)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [compiler.cached_cubin(READ_ALL, 90) for _ in range(2)] == [cubin, cubin]
    assert len(compiles) == 2


@pytest.mark.parametrize("folder", ["off", f"{os.devnull}/cannot-be-made"])
def test_without_a_writable_cache_kernels_still_compile(compiles, monkeypatch, folder):
    monkeypatch.setenv("KERNEL_ROUTES_CACHE_DIR", folder)
    assert compiler.cached_cubin(READ_ALL, 90) == compiler.cached_cubin(READ_ALL, 90)
    assert len(compiles) == 2
