"""TP, SP and CP in real processes. On a GPU the ranks share it, over Gloo."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("size", "layouts"), [(1, 3), (2, 3), (4, 5)])
def test_every_layout_gives_the_bits_of_one_rank(size, layouts, device, tmp_path):
    command = [
        sys.executable,
        "-m",
        "support.parallel_ranks",
        tmp_path / "store",
        device,
        str(size),
    ]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([*command, str(r)], env=environment, **pipes) for r in range(size)]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert all(f"{layouts} layouts agree" in output for output in outputs), "\n".join(outputs)
