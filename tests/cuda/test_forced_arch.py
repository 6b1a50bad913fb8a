"""KERNEL_ROUTES_FORCE_ARCH, by which one GPU stands in for another."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from kernel_routes import envs, tiles
from kernel_routes.autotune.timer import READ_ALL
from kernel_routes.cuda import device, launch
from kernel_routes.errors import ConfigError
from kernel_routes.tiles import Gpu


@pytest.fixture
def force(monkeypatch):
    def force(text, real):
        monkeypatch.setenv(envs.FORCE_ARCH.name, text)
        for module in (device, launch):
            monkeypatch.setattr(module, "real_gpu", lambda _: tiles.TABLE[real].example)
        device.gpu.cache_clear()

    yield force
    device.gpu.cache_clear()


@pytest.mark.parametrize(
    ("text", "real", "expected"),
    [
        ("off", 90, Gpu(90, 132, 227 << 10)),
        ("sm_80", 90, Gpu(80, 132, 163 << 10)),
        ("SM_89", 90, Gpu(89, 132, 99 << 10)),
        ("sm_80", 89, Gpu(80, 128, 99 << 10)),
    ],
)
def test_the_gpu_keeps_its_multiprocessors_and_never_gains_memory(force, text, real, expected):
    force(text, real)
    assert device.gpu(0) == expected
    assert device.arch_name(torch.device("cuda:0")) == f"sm_{expected.arch}"


@pytest.mark.parametrize(
    ("text", "real", "words"), [("sm_90", 90, "one of sm_80"), ("sm_80", 75, "not sm_75")]
)
def test_what_cannot_be_forced_is_named(force, text, real, words):
    force(text, real)
    with pytest.raises(ConfigError, match=f"KERNEL_ROUTES_FORCE_ARCH.*{words}"):
        device.gpu(0)


def test_kernels_are_compiled_for_the_real_gpu_and_launched_as_on_the_forced_one(force):
    force("sm_89", 90)
    stand_ins = dict.fromkeys(("bindings", "checked", "in_context", "cached_cubin"), mock.DEFAULT)
    with mock.patch.multiple(launch, **stand_ins) as mocks:
        configuration = launch.Kernel(READ_ALL, 0)._build_configuration((1, 1), 0)
    mocks["cached_cubin"].assert_called_once_with(READ_ALL, 90)
    assert configuration.numAttrs != 1  # No dependent launch.


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_the_routes_keep_their_contracts(arch):
    command = [sys.executable, "-m", "kernel_routes", "check"]
    result = subprocess.run(
        command, env={**os.environ, envs.FORCE_ARCH.name: arch}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert arch in result.stdout
