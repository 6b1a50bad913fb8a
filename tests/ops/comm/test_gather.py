"""Gathers between real processes: by CUDA IPC on a GPU, and over Gloo on the CPU."""

import importlib.util

import pytest

from support.ranks import run_ranks


def assert_all_finished(outputs):
    assert all("every byte arrived" in output for output in outputs), "\n".join(outputs)
    assert not any("FutureWarning" in output for output in outputs), outputs[0]


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
def test_bytes_fallbacks_and_groups(size, device, tmp_path):
    variables = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "KERNEL_ROUTES_GATHER_TIMEOUT": "60",
    }
    assert_all_finished(run_ranks("gather_ranks", size, tmp_path, device, "bytes", **variables))


@pytest.mark.full
def test_the_b12x_adapter_passes_the_real_packages_checks(tmp_path):
    if importlib.util.find_spec("b12x") is None:
        pytest.skip("needs b12x; `make test` installs it")
    assert_all_finished(run_ranks("gather_ranks", 2, tmp_path, "cpu", "b12x"))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_killing_a_rank_fails_the_others_within_the_bound(size, tmp_path):
    bound = {"KERNEL_ROUTES_GATHER_TIMEOUT": "2"}
    outputs = run_ranks("gather_ranks", size, tmp_path, "cuda", "killed", **bound)
    for output in (outputs[0], *outputs[2:]):
        # A rank that is still there 4 s after the bound prints its stack instead.
        assert output.endswith("rank 1 in a gather (KERNEL_ROUTES_GATHER_TIMEOUT), and exits.\n")
        assert "received" not in output


@pytest.mark.gpu
def test_ranks_that_disagree_on_the_size_fail(tmp_path):
    bound = {"KERNEL_ROUTES_GATHER_TIMEOUT": "20"}
    for output in run_ranks("gather_ranks", 2, tmp_path, "cuda", "other size", **bound):
        assert "tensors of other sizes" in output
        assert "received" not in output
