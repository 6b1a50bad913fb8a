"""The self-check of deterministic-experts' routers."""

from typing import Any

import torch

from kernel_routes.autotune import scratch, self_check
from kernel_routes.kernels.logits import DTYPES
from kernel_routes.ops import deterministic_routing
from kernel_routes.ops.sigmoid_routing import Settings, sigmoid_routing


def routings(device: torch.device, experts: int, top_k: int, renormalize: bool) -> None:
    for dtype in DTYPES:
        logits = scratch.values(device, dtype, 5, experts)
        weights, ids = deterministic_routing(logits, top_k, renormalize)
        scores, order = logits.float().sort(dim=1, descending=True, stable=True)
        stock = (scores[:, :top_k] if renormalize else scores).softmax(1)[:, :top_k]
        self_check.require_close("the router", ids, order[:, :top_k])
        self_check.require_close("the router's weights", weights, stock)


def sigmoid_routings(device: torch.device, experts: int, *settings: Any) -> None:
    """Against the CPU path. The biases are far enough apart that no rounding moves a choice."""
    logits = scratch.values(device, torch.float32, 5, experts)
    order = scratch.values(device, torch.float32, experts).argsort()
    bias = 4 * order.float() ** 1.5
    weights, ids = sigmoid_routing(logits, bias, Settings(*settings))
    stock_weights, stock_ids = sigmoid_routing(logits.cpu(), bias.cpu(), Settings(*settings))
    self_check.require_close("the router", ids.cpu(), stock_ids)
    self_check.require_close("the router's weights", weights.cpu(), stock_weights)
