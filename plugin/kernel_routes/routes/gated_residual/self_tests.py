"""The self-check of gated-residual."""

from collections.abc import Sequence

import torch
from torch.nn.functional import linear, silu

from kernel_routes.autotune import scratch, self_check
from kernel_routes.ops import gated_residual_down, gated_residual_mix


def site(
    device: torch.device,
    shapes: tuple[tuple[int, ...], ...],
    dtype: torch.dtype,
    streams: int,
    round_sums: bool,
    batches: Sequence[int],
) -> None:
    down, up = (scratch.weight(device, dtype, *shape) for shape in shapes)
    up *= 16  # Or every gate would be near a half, whatever the GEMM.
    rank = up.shape[1]
    options = {"round_sums": round_sums, "constant_weights": True}
    for tokens in batches:
        xn = scratch.values(device, dtype, tokens, down.shape[1])
        lowrank, inject = gated_residual_down(xn, down, streams, rank, **options, tile=None)
        sums = linear(xn, down).float()
        what = f"projection at {tokens} tokens"
        self_check.require_close(f"the down {what}", lowrank, silu(sums[:, :rank] / streams))
        if inject is not None:
            stock = sums[:, rank : rank + streams]
            self_check.require_close(f"the injection's {what}", inject, stock)
        out = gated_residual_mix(lowrank, xn, up, streams, **options, tile=None)
        mixed = (linear(lowrank, up).float().sigmoid() * xn).view(tokens, streams, -1).mean(1)
        self_check.require_close(f"the up {what}", out, mixed)
