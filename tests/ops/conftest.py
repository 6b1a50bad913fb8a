import shutil

import pytest

pytest.importorskip("torch")


@pytest.fixture
def emulate_on_the_cpu(device, monkeypatch):
    from kernel_routes.ops import (
        exact_topk,
        gated_cuda,
        gated_silu,
        gemm_cuda,
        join,
        linear_cuda,
        packed_cuda,
    )
    from support import emulator

    if device == "cpu":
        if not shutil.which("g++"):
            pytest.skip("the emulator needs g++")
        for module in (
            exact_topk,
            gated_cuda,
            gated_silu,
            gemm_cuda,
            join,
            linear_cuda,
            packed_cuda,
        ):
            monkeypatch.setattr(module, "load_kernel", emulator.load_kernel)
