"""The self-check of the aux-gemv routes."""

import torch
from torch.nn.functional import linear

from kernel_routes.autotune import scratch, self_check
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.ops.linear import gemms


def launch(
    device: torch.device,
    shapes: tuple[tuple[int, ...], ...],
    fp32: tuple[bool, ...],
    dtype: torch.dtype,
    kind: type[StoredWeight] | None,
    tokens: int,
) -> None:
    plain = [scratch.weight(device, dtype, *shape) for shape in shapes]
    held = [self_check.stored(kind, w, keep_original=True) if kind else w for w in plain]
    x = scratch.values(device, dtype, tokens, shapes[0][1])
    for out, weight in zip(gemms(x, held, None, fp32, constant=True), plain, strict=True):
        what = f"{len(weight)} x {x.shape[1]} at {tokens} tokens"
        self_check.require_close(what, out, linear(x, weight))
