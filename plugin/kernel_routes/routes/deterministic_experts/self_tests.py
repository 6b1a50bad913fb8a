"""The self-check of deterministic-experts' router."""

import torch

from kernel_routes.autotune import scratch, self_check
from kernel_routes.kernels.logits import DTYPES
from kernel_routes.ops import deterministic_routing


def routings(device: torch.device, experts: int, top_k: int, renormalize: bool) -> None:
    for dtype in DTYPES:
        logits = scratch.values(device, dtype, 5, experts)
        weights, ids = deterministic_routing(logits, top_k, renormalize)
        scores, order = logits.float().sort(dim=1, descending=True, stable=True)
        stock = (scores[:, :top_k] if renormalize else scores).softmax(1)[:, :top_k]
        self_check.require_close("the router", ids, order[:, :top_k])
        self_check.require_close("the router's weights", weights, stock)
