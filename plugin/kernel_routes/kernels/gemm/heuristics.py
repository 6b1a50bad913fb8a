"""Chooses a GEMM's kernel and schedule from its tokens, formats, order of summation and GPU.

Nothing here compiles or launches: `runtime` prepares what was chosen. The decode kernel's tiles
come from `kernel_routes.tiles`, which imports no torch, and the schedules for packed weights from
the `_schedules` modules.
"""

import enum
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_routes import envs, tiles
from kernel_routes.cuda import device as devices
from kernel_routes.cuda.tensor_map import can_map
from kernel_routes.errors import RouteError
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import (
    decode_gemm,
    decode_gemm_activated,
    plain_gemm,
    sm80_packed_gemm,
    sm80_schedules,
    sm90_packed_gemm,
    sm90_prefill_gemm,
    sm90_prefill_schedules,
    sm90_schedules,
)
from kernel_routes.kernels.operands import Weight
from kernel_routes.tiles import (
    HOPPER,
    MAX_DECODE_TOKENS,
    SEGMENTS,
    TILE_COLUMNS,
    TILE_ROWS,
    Gpu,
    Tile,
    ceil_div,
)


class Gemm(NamedTuple):
    """The operands of one call. Only their layouts matter, so they may be meta tensors."""

    x: Tensor  # A matrix.
    weights: Sequence[Any]
    outs: Sequence[Tensor]
    segments: int | None  # The order: so many segments of the fixed tree, or None for the fastest.
    constant: bool = False  # Plain weights may be fetched while the previous kernel runs.


class Fallback(enum.Enum):
    """What is chosen where no single launch of ours serves."""

    SEPARATE_LAUNCHES = enum.auto()  # The weights cannot share a launch.
    # Multiply by the unpacked weight that was kept, which is right even if the packed one is stale.
    KEPT_WEIGHT = enum.auto()
    UNPACK = enum.auto()  # Unpack into scratch memory, and multiply by that.
    CUBLAS = enum.auto()


# A tile stands for the decode kernel, and a schedule for the kernel of its module.
Sm90Schedule = sm90_packed_gemm.Schedule | sm90_prefill_gemm.Schedule
Choice = Tile | plain_gemm.Schedule | Sm90Schedule | sm80_packed_gemm.Schedule | Fallback
ActivatedChoice = decode_gemm_activated.Block | Sm90Schedule

# Which kernel

# On Hopper, unpacking first beats `sm90_prefill_gemm` only in the tree's order, and beyond this.
_SM90_MAX_PREFILL_TREE_TOKENS = 4096
# The limits for a weight that only `sm90_packed_gemm` takes: in any order, and in the tree's.
_SM90_MAX_TOKENS = 5120
_SM90_MAX_TREE_TOKENS = 768
# The same on other GPUs, as estimated. On sm_100, cuBLAS has far faster instructions than mma.
_SM80_MAX_TOKENS = 768
_SM80_MAX_TREE_TOKENS = 256
_SM100_MAX_TOKENS = 256
# Where calibration has found unpacking ahead sooner, by GPU, rows and columns.
CALIBRATED_MOST_TOKENS: dict[tuple[Gpu, int, int], int] = {}
# With more row tiles than this for each multiprocessor, Hopper's large blocks win at 32 tokens.
_TALL_ROW_TILES = 8
_SCRATCH_BYTES = 256 << 20
_HUGE_BATCH = 1 << 15
# Between them, these batches take every kernel that any batch takes.
BATCHES = (*tiles.TOKEN_COUNTS, *sm90_prefill_schedules.BATCHES, _HUGE_BATCH, _HUGE_BATCH + 128)


def _is_decode(gpu: Gpu, tokens: int, segments: int | None) -> bool:
    return tokens <= MAX_DECODE_TOKENS or (segments is not None and gpu.arch < plain_gemm.MIN_ARCH)


def _decodes_by_wgmma(gpu: Gpu, x: Tensor, weight: Weight, segments: int | None) -> bool:
    """Whether `sm90_packed_gemm` is ahead on a full batch of decode, with the same bits."""
    if gpu.arch != HOPPER or isinstance(weight, Tensor) or weight.original is not None:
        return False
    return (
        tiles.row_tiles_per_multiprocessor(gpu, weight.shape[0]) > _TALL_ROW_TILES
        and _max_packed_gemm_tokens(gpu, weight, segments or SEGMENTS) > 0
        and can_map(operands.dense_rows(x))
        and tiles.forced_size("linear", len(x)) is None
    )


def _max_packed_gemm_tokens(gpu: Gpu, weight: StoredWeight, segments: int | None) -> int:
    """The largest batch that is multiplied without unpacking; 0 if no kernel can."""
    rows, columns = weight.shape
    is_hopper = gpu.arch == HOPPER
    has_kernel = weight.has_wgmma_kernel if is_hopper else gpu.arch >= plain_gemm.MIN_ARCH
    if rows % 4 or not has_kernel:
        return 0
    if segments is not None:
        if tiles.segment_columns(columns, segments) % TILE_COLUMNS:
            return 0
        if is_hopper and sm90_prefill_schedules.serves(rows, columns, segments):
            return _SM90_MAX_PREFILL_TREE_TOKENS
        return _SM90_MAX_TREE_TOKENS if is_hopper else _SM80_MAX_TREE_TOKENS
    if is_hopper:
        is_unlimited = sm90_prefill_schedules.serves(rows, columns, segments)
        limit = sys.maxsize if is_unlimited else _SM90_MAX_TOKENS
    elif tiles.architecture(gpu.arch) is tiles.TABLE[100]:
        limit = _SM100_MAX_TOKENS
    else:
        limit = _SM80_MAX_TOKENS
    return min(limit, CALIBRATED_MOST_TOKENS.get((gpu, rows, columns), limit))


def _choose_for_decode(gpu: Gpu, gemm: Gemm) -> Choice:
    x, weights, _, segments, constant = gemm
    tokens, columns = x.shape
    rows = sum(weight.shape[0] for weight in weights)
    is_full = tiles.token_class(tokens) == MAX_DECODE_TOKENS
    if is_full and len(weights) == 1 and _decodes_by_wgmma(gpu, x, weights[0], segments):
        return sm90_schedules.choose(gpu, tokens, rows, columns, segments)
    early = constant and not any(isinstance(weight, StoredWeight) for weight in weights)
    tile = tiles.for_linear(gpu, tokens, rows, columns, segments or SEGMENTS, early=early)
    return tiles.in_force(gpu, "linear", tokens, tile)


def _tile_for_narrow_weight(
    gpu: Gpu, tokens: int, weight: StoredWeight, segments: int | None
) -> Tile | None:
    """While its smallest blocks fit in one wave, the decode kernel is ahead on a large batch."""
    rows, columns = weight.shape
    least_tokens = min(tiles.TOKEN_COUNTS)
    blocks = ceil_div(rows, TILE_ROWS) * ceil_div(tokens, least_tokens)
    if gpu.arch != HOPPER or segments is None or blocks > gpu.multiprocessors:
        return None
    return tiles.for_linear(gpu, least_tokens, rows, columns, segments)


def _choose_for_large_batch(gpu: Gpu, gemm: Gemm) -> Choice:
    x, weights, outs, segments, _ = gemm
    tokens, columns = x.shape
    weight = weights[0]
    if isinstance(weight, Tensor):
        if not segments:
            return Fallback.CUBLAS
        return choose_plain_schedule(gpu, x, weight, outs[0], segments)
    if weight.original is not None:
        return Fallback.KEPT_WEIGHT
    if tile := _tile_for_narrow_weight(gpu, tokens, weight, segments):
        return tile
    if tokens <= _max_packed_gemm_tokens(gpu, weight, segments):
        rows = weight.shape[0]
        if gpu.arch == HOPPER and can_map(operands.dense_rows(x)):
            return sm90_prefill_schedules.choose(gpu, tokens, rows, columns, segments)
        if gpu.arch != HOPPER and operands.is_aligned(operands.dense_rows(x)):
            return sm80_schedules.choose(gpu, tokens, rows, columns, segments)
    return Fallback.UNPACK


def choose(gpu: Gpu, gemm: Gemm) -> Choice:
    weights = gemm.weights
    formats = {type(weight) for weight in weights if isinstance(weight, StoredWeight)}
    # Only the decode kernel can tell whether a lossy weight or its unpacked copy is current.
    is_lossy = not all(kind.is_lossless for kind in formats)
    wants_decode = is_lossy or _is_decode(gpu, len(gemm.x), gemm.segments)
    is_decode = wants_decode and all(operands.has_dense_rows(weight) for weight in weights)
    if len(formats) > 1 or len(weights) > (decode_gemm.MOST_WEIGHTS if is_decode else 1):
        return Fallback.SEPARATE_LAUNCHES
    return _choose_for_decode(gpu, gemm) if is_decode else _choose_for_large_batch(gpu, gemm)


def band_rows(rows: int, columns: int) -> int:
    """How many rows `Fallback.UNPACK` unpacks at a time."""
    bands = ceil_div(2 * rows * columns, _SCRATCH_BYTES)
    return 128 * ceil_div(rows, 128 * bands)


def choose_gated(
    gpu: Gpu, kernel: str, tokens: int, table: Callable[[Gpu, int], Tile], size: str | None
) -> Tile | None:
    """For the gated residual's GEMMs. None is the large-batch kernel."""
    tile = table(gpu, tiles.token_class(tokens))
    if size is not None:
        return tiles.resized(gpu, tile, envs.parse_tile_size(size))
    return tiles.in_force(gpu, kernel, tokens, tile) if _is_decode(gpu, tokens, SEGMENTS) else None


def gated_down_splits(tokens: int) -> int:
    """For large batches. Few tokens make few output tiles, so more blocks share each one's K."""
    if tokens <= 256:
        return 16
    return 8 if tokens <= 512 else tiles.DOWN_SEGMENTS // SEGMENTS


# Schedules for plain weights

_SHORTEST_SPLIT = 512  # Columns of K. A shorter split does not repay the launch that reduces them.


def choose_plain_schedule(
    gpu: Gpu, x: Tensor, weight: Tensor, out: Tensor, segments: int
) -> plain_gemm.Schedule:
    if gpu.arch < plain_gemm.MIN_ARCH:
        raise RouteError(
            f"The deterministic ops need an NVIDIA GPU of sm_{plain_gemm.MIN_ARCH} or later."
        )
    rows, depth = x.shape
    columns = len(weight)
    views = [plain_gemm.as_row_major(operand)[0] for operand in (x, weight)]
    row_blocks = ceil_div(rows, plain_gemm.BLOCK_ROWS)
    if gpu.arch == HOPPER and all(map(can_map, views)) and columns * out.itemsize % 16 == 0:
        cluster = (2, 1) if row_blocks % 2 == 0 else (1, 2)
        block_columns = plain_gemm.BLOCK_ROWS
    else:
        cluster = None
        aligned = all(map(operands.is_aligned, views))
        block_columns = plain_gemm.default_block(gpu, segments, aligned=aligned).columns
    blocks = row_blocks * ceil_div(columns, block_columns)
    max_splits = max(1, min(segments, gpu.multiprocessors // blocks, depth // _SHORTEST_SPLIT))
    splits = 1 << (max_splits.bit_length() - 1)  # Each takes a subtree, so a power of two.
    return plain_gemm.Schedule(splits, cluster)


# Gate-and-up GEMMs with the MLP's activation in their epilogue

_LONG_ROW = 4096  # From this many columns, a block lives long enough to repay a cluster's barriers.


def _choose_activated_for_decode(
    gpu: Gpu, x: Tensor, weight: StoredWeight, segments: int | None
) -> ActivatedChoice | None:
    rows, columns = weight.shape
    tokens = tiles.token_class(len(x))
    # This kernel has half as many blocks, which would leave the GPU idle on a short weight.
    if tiles.row_tiles_per_multiprocessor(gpu, rows) < 2 or tiles.forced_size("linear", tokens):
        return None
    if tokens > 8 and _decodes_by_wgmma(gpu, x, weight, segments):
        return sm90_schedules.choose(gpu, tokens, rows, columns, segments)
    tile = tiles.for_linear(gpu, tokens, rows, columns, segments or SEGMENTS)
    if tile.row_tiles % 2 == 0:
        return decode_gemm_activated.Block(tile)
    if tokens == 8 and columns >= _LONG_ROW:
        return decode_gemm_activated.Block(tile, paired=True)
    return decode_gemm_activated.Block(replace(tile, row_tiles=tile.row_tiles + 1, stages=2))


def choose_activated(
    gpu: Gpu, x: Tensor, weight: StoredWeight, segments: int | None
) -> ActivatedChoice | None:
    """None where the GEMM and the activation take a launch each."""
    if gpu.arch != HOPPER or weight.original is not None or not weight.has_wgmma_kernel:
        return None
    if weight.shape[0] % (2 * TILE_ROWS):
        return None
    if x.stride(1) != 1 or not can_map(x) or not operands.is_aligned(x):
        return None
    if len(x) <= MAX_DECODE_TOKENS:
        return _choose_activated_for_decode(gpu, x, weight, segments)
    if segments and len(x) > _max_packed_gemm_tokens(gpu, weight, segments):
        return None
    rows, columns = weight.shape
    choice = sm90_prefill_schedules.choose(gpu, len(x), rows, columns, segments)
    is_split = isinstance(choice, sm90_packed_gemm.Schedule) and choice.splits > 1
    return None if is_split else choice


def activated_batches(
    gpu: Gpu, weight: StoredWeight, segments: int | None
) -> Iterator[tuple[ActivatedChoice, Tensor]]:
    """Each of `BATCHES` that gets a fused kernel on this weight: its choice, and a meta x."""
    for tokens in BATCHES:
        x = torch.empty((tokens, weight.shape[1]), dtype=weight.dtype, device="meta")
        if choice := choose_activated(gpu, x, weight, segments):
            yield choice, x


def activated_choices(
    gpu: Gpu, weight: StoredWeight, segments: int | None
) -> dict[ActivatedChoice, Tensor]:
    """Each choice once, with its smallest batch."""
    smallest_first = list(activated_batches(gpu, weight, segments))
    return dict(reversed(smallest_first))


# Where the packed kernel beats cuBLAS. The limits come from `kernel-routes bench --grid` on Hopper,
# timed without PDL overlap, which is the stricter way.

_MIN_COLUMNS = ((256, 0), (2048, 576), (math.inf, 1024))  # For up to so many rows.
_UNALIGNED = "its rows are not contiguous multiples of 16 bytes"


def _fills_the_gpu_at_32_tokens(gpu: Gpu, rows: int, columns: int) -> bool:
    tile = tiles.for_linear(gpu, 32, rows, columns)
    slots = tiles.waves(gpu, rows, tile.row_tiles) * gpu.multiprocessors * tile.row_tiles
    return rows >= 0.9 * slots * TILE_ROWS and tile.row_tiles > 1


def max_tokens_on(gpu: Gpu, rows: int, columns: int) -> int:
    """The largest batch to serve for a weight of this shape; 0 if the stock kernel is faster."""
    if columns > (5120 if rows < 1024 else 14 * rows):  # Too few blocks, each with too long a K.
        return 0
    if columns >= 4096 and gpu.arch == HOPPER:
        return 32 if _fills_the_gpu_at_32_tokens(gpu, rows, columns) else 16
    # Short rows repay a block's fixed cost only if blocks are few.
    min_columns = next(limit for max_rows, limit in _MIN_COLUMNS if rows <= max_rows)
    return 16 if columns >= min_columns else 0


def max_tokens(weight: Tensor) -> int:
    if weight.device.type != "cuda":  # The CPU path is there to check the route, not to be fast.
        return max(tiles.TOKEN_COUNTS)
    return max_tokens_on(devices.gpu(weight.device.index), *weight.shape)


def shape_unsupported_reason(
    gpu: Gpu | None, dtype: torch.dtype, rows: int, columns: int
) -> str | None:
    """What can be told before a weight exists. A `gpu` of None is the CPU."""
    if dtype != torch.bfloat16:
        return f"its weight is {str(dtype).removeprefix('torch.')}, not bfloat16"
    if columns % 8:
        return _UNALIGNED
    if PackedWeight.least_nbytes(rows, columns) >= rows * columns * dtype.itemsize:
        return "it would not shrink: it is padded to tiles of 16 rows and 64 columns"
    if gpu and max_tokens_on(gpu, rows, columns) == 0:
        return f"the stock kernel is as fast on {rows} x {columns}"
    return None


def unsupported_reason(weight: Tensor) -> str | None:
    """Why a weight of this kind is left to the stock kernel, whatever its values."""
    if weight.ndim != 2 or weight.numel() == 0 or weight.device.type == "meta":
        return "its weight is not a matrix in memory"
    gpu = devices.gpu(weight.device.index) if weight.device.type == "cuda" else None
    if reason := shape_unsupported_reason(gpu, weight.dtype, *weight.shape):
        return reason
    is_aligned = weight.is_contiguous() and weight.storage_offset() % 8 == 0
    return None if is_aligned else _UNALIGNED
