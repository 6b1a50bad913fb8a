"""Which weights and batches the packed kernel should serve: those on which it beats cuBLAS.

The limits come from `kernel-routes bench --grid` on Hopper, by the stricter, spaced timing.
"""

import math

import torch
from torch import Tensor

from kernel_routes import tiles
from kernel_routes.cuda.device import gpu
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.tiles import HOPPER, TILE_ROWS, Gpu

_SHORTEST_ROWS = ((256, 0), (2048, 576), (math.inf, 1024))  # N, K
_UNALIGNED = "its rows are not contiguous multiples of 16 bytes"


def _fills_the_gpu_at_32_tokens(device: Gpu, rows: int, columns: int) -> bool:
    tile = tiles.for_linear(device, 32, rows, columns)
    slots = tiles.waves(device, rows, tile.row_tiles) * device.multiprocessors * tile.row_tiles
    return rows >= 0.9 * slots * TILE_ROWS and tile.row_tiles > 1


def max_tokens_on(device: Gpu, rows: int, columns: int) -> int:
    """The largest batch to serve for a weight of this shape; 0 if the stock kernel is faster."""
    if columns > (5120 if rows < 1024 else 14 * rows):  # Too few blocks, with too long a walk.
        return 0
    if columns >= 4096 and device.arch == HOPPER:
        return 32 if _fills_the_gpu_at_32_tokens(device, rows, columns) else 16
    # Short rows repay a block's fixed cost only if blocks are few.
    shortest = next(columns for most_rows, columns in _SHORTEST_ROWS if rows <= most_rows)
    return 16 if columns >= shortest else 0


def max_tokens(weight: Tensor) -> int:
    if weight.device.type != "cuda":  # The CPU path is there to check the route, not to be fast.
        return max(tiles.TOKEN_COUNTS)
    return max_tokens_on(gpu(weight.device.index), *weight.shape)


def shape_unsupported_reason(
    device: Gpu | None, dtype: torch.dtype, rows: int, columns: int
) -> str | None:
    """What can be told before a weight exists. A device of None is the CPU."""
    if dtype != torch.bfloat16:
        return f"its weight is {str(dtype).removeprefix('torch.')}, not bfloat16"
    if columns % 8:
        return _UNALIGNED
    if PackedWeight.least_nbytes(rows, columns) >= rows * columns * dtype.itemsize:
        return "it would not shrink: it is padded to tiles of 16 rows and 64 columns"
    if device and max_tokens_on(device, rows, columns) == 0:
        return f"the stock kernel is as fast on {rows} x {columns}"
    return None


def unsupported_reason(weight: Tensor) -> str | None:
    """Why a weight of this kind is left to the stock kernel, whatever its values."""
    if weight.ndim != 2 or weight.numel() == 0 or weight.device.type == "meta":
        return "its weight is not a matrix in memory"
    device = gpu(weight.device.index) if weight.device.type == "cuda" else None
    is_aligned = weight.is_contiguous() and weight.storage_offset() % 8 == 0
    return shape_unsupported_reason(device, weight.dtype, *weight.shape) or (
        None if is_aligned else _UNALIGNED
    )
