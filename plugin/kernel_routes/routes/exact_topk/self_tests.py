"""The self-check of exact-topk."""

import torch

from kernel_routes.autotune import scratch, self_check
from kernel_routes.cuda import device as devices
from kernel_routes.kernels.attention.heuristics import choose_topk_schedule
from kernel_routes.ops import topk

_COLUMNS = 20_001  # Enough for a cluster to share a row.


def selections(device: torch.device, k: int) -> None:
    batches = [1]
    if device.type == "cuda":
        gpu = devices.gpu(device.index)
        sizes = [2**i for i in reversed(range(10))]
        # The sizes fall, so each schedule keeps the smallest batch that takes it.
        by_schedule = {choose_topk_schedule(gpu, rows, _COLUMNS): rows for rows in sizes}
        batches = list(by_schedule.values())
    for rows in batches:
        scores = scratch.values(device, torch.float32, rows, _COLUMNS)
        lengths = torch.full((rows,), _COLUMNS, dtype=torch.int32, device=device)
        best = scores.sort(dim=1, descending=True, stable=True).indices[:, :k].sort(dim=1).values
        self_check.require_close(f"the top {k} of {rows} rows", topk(scores, lengths, k), best)
