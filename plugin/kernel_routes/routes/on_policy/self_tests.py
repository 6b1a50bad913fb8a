"""The self-test of on-policy's own kernels."""

import torch

from kernel_routes.autotune import scratch, self_check
from kernel_routes.ops.log_softmax import log_softmax
from kernel_routes.ops.rope import rope

_TOKENS, _VOCABULARY = 5, 5003


def kernels(device: torch.device, head_size: int, dtype: torch.dtype) -> None:
    for kind in (dtype, torch.float32):
        logits = scratch.values(device, kind, _TOKENS, _VOCABULARY, scale=4)
        # As probabilities, in which a wrong normalizer is not lost beside the logits.
        ours = log_softmax(logits).exp()
        stock = logits.float().softmax(1)
        self_check.require_close("the log-softmax", ours, stock)
    x = scratch.values(device, dtype, _TOKENS, 3, head_size)
    table = scratch.values(device, dtype, _TOKENS, head_size)
    positions = torch.arange(_TOKENS, device=device).flip(0)
    q, k = rope(x[:, :2].flatten(1), x[:, 2], positions, table)
    a, b = x.float().chunk(2, dim=2)
    cos, sin = table[positions, None].float().chunk(2, dim=2)
    turned = torch.cat((a * cos - b * sin, b * cos + a * sin), dim=2).flatten(1)
    self_check.require_close("RoPE", torch.cat((q, k), dim=1), turned)
