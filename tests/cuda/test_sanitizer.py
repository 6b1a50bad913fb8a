import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernel_routes

TESTS = Path(__file__).parents[1]
KINDS = ("", "gemm_", "experts_", "norm_", "policy_", "attention_", "gdn_")
WORKLOADS = [f"sanitizer_{kind}workload" for kind in KINDS]
# The workloads whose kernels differ on other GPUs run again as on those.
CASES = [(workload, "off") for workload in WORKLOADS]
CASES += [(WORKLOADS[1], "sm_80"), (WORKLOADS[1], "sm_89"), (WORKLOADS[2], "sm_89")]
CASES += [(WORKLOADS[5], "sm_89")]
KERNELS = "gemm reduce_partials gated_ topk pack lookup experts rms_norm act_and_mul rope logsumexp"
KERNELS += " kv_ attention gdn_"


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize(("workload", "arch"), CASES)
def test_compute_sanitizer_finds_nothing(tool, workload, arch):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    paths = [Path(kernel_routes.__file__).parents[1], TESTS]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "KERNEL_ROUTES_FORCE_ARCH": arch,
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # Each tensor gets an allocation of its own.
    }
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    # cuda-bindings probes for entry points that a driver may lack. The plugin checks its own calls.
    command += ["--report-api-errors=no"]
    # cuda-bindings runs ldconfig, and the sanitizer can hang as it follows that child.
    command += ["--target-processes=application-only"]
    command += [f"--kernel-name=kns={name}" for name in KERNELS.split()]
    command += [sys.executable, "-m", f"support.{workload}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "workload finished" in result.stdout
