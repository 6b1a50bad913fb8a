"""Chooses the top-k kernel's schedule. Nothing here compiles or launches."""

from kernel_routes.kernels.attention import topk
from kernel_routes.tiles import HOPPER, Gpu


def choose_topk_schedule(gpu: Gpu, rows: int, columns: int) -> topk.Schedule:
    """Goes by the width, since the rows' lengths are known only on the device."""
    one_block = topk.Schedule()
    if gpu.arch < HOPPER or columns <= one_block.threads * one_block.values:
        return one_block
    for cluster in (8, 4, 2):
        if rows * cluster <= 2 * gpu.multiprocessors:
            return topk.Schedule(cluster)
    return one_block


def topk_schedules(gpu: Gpu) -> set[topk.Schedule]:
    """Every schedule that any batch gets."""
    return {choose_topk_schedule(gpu, 2**i, columns) for i in range(10) for columns in (1, 2**20)}
