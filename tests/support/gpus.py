"""Standing in for a GPU."""

import shutil

import pytest

from kernel_routes import tiles
from kernel_routes.cuda import device, launch
from kernel_routes.ops import library
from support import emulator


def pretend(monkeypatch, gpu):
    """Has kernels chosen as on that GPU, in plans that end with the test."""
    monkeypatch.setattr(device, "gpu", lambda _: gpu)
    monkeypatch.setattr(library, "_plans", {})


def emulate(monkeypatch):
    """CPU tensors then take an Ampere's kernels, through the emulator."""
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    pretend(monkeypatch, tiles.TABLE[80].example)
    monkeypatch.setattr(device, "index_of", lambda _: 0)
    monkeypatch.setattr(launch, "load_kernel", emulator.load_kernel)
