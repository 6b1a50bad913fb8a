"""Real processes in one Gloo group. On a GPU they share it."""

import os
import subprocess
import sys
from datetime import timedelta

import torch.distributed as dist


def run_ranks(module, size, folder, *arguments, **variables):
    """Runs a module of this package on each rank, and returns what each printed."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **variables,
    }
    command = [sys.executable, "-um", f"support.{module}", folder / "store", str(size)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([*command, str(rank), *arguments], env=environment, **pipes)
        for rank in range(size)
    ]
    try:
        return [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def join_group():
    """In such a module: the group, then the arguments."""
    store, size, rank, *arguments = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=90), int(size), int(rank))
    return dist.group.WORLD, *arguments
