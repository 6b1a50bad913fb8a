"""The one map from a GEMM's tokens, formats, order of summation and GPU to its kernels."""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_routes import envs, tiles
from kernel_routes.cuda import device as devices
from kernel_routes.cuda.tensor_map import can_map
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.formats import unpack
from kernel_routes.kernels.gemm import (
    cublas,
    decode_gemm,
    plain_gemm,
    sm80_packed_gemm,
    sm90_packed_gemm,
    summation,
)
from kernel_routes.kernels.gemm.decode_gemm import Fill
from kernel_routes.kernels.operands import Weight
from kernel_routes.tiles import MAX_DECODE_TOKENS, SEGMENTS, Gpu, Tile, ceil_div

_SCRATCH_BYTES = 256 << 20
# Beyond these, unpacking first costs less: in any order of summation, and in the tree's.
MOST_TOKENS, _MOST_TREE_TOKENS = 5120, 768
# The same on other GPUs, as estimated. On sm_100, cuBLAS has far faster instructions than mma.
_MOST_WIDE_TOKENS, _MOST_WIDE_TREE_TOKENS, _MOST_WIDE_TOKENS_ON_SM_100 = 768, 256, 256
# Where start-up has found unpacking ahead sooner, by GPU, rows and columns.
CALIBRATED_MOST_TOKENS: dict[tuple[Gpu, int, int], int] = {}
# With more row tiles than this for each multiprocessor, Hopper's large blocks win at 32 tokens.
_TALL = 8
# Between them, these batches take every kernel that any batch takes.
BATCHES = (*tiles.TOKEN_COUNTS, *range(64, MOST_TOKENS + 192, 32), 1 << 15, (1 << 15) + 128)


class Gemm(NamedTuple):
    x: Tensor  # A matrix.
    weights: Sequence[Any]
    outs: Sequence[Tensor]
    segments: int | None  # The order: so many segments of the fixed tree, or None for the fastest.
    constant: bool = False  # Plain weights may be fetched while the previous kernel runs.


class Step(enum.Enum):
    """What is chosen where no single launch of ours serves."""

    APART = enum.auto()  # The weights share no launch.
    ORIGINAL = enum.auto()  # It is right even where the stored form is out of date.
    UNPACK = enum.auto()
    CUBLAS = enum.auto()


def _is_decode(gpu: Gpu, tokens: int, segments: int | None) -> bool:
    return tokens <= MAX_DECODE_TOKENS or (segments is not None and gpu.arch < plain_gemm.MIN_ARCH)


def decodes_by_wgmma(gpu: Gpu, x: Tensor, weight: Weight, segments: int | None) -> bool:
    """Whether `gemm_packed` is ahead on a full batch of decode, with the same bits."""
    if gpu.arch != tiles.HOPPER or isinstance(weight, Tensor) or weight.original is not None:
        return False
    return (
        tiles.row_tiles_per_multiprocessor(gpu, weight.shape[0]) > _TALL
        and _most_fused_tokens(gpu, weight, segments or SEGMENTS) > 0
        and can_map(operands.dense_rows(x))
        and tiles.forced_size("linear", len(x)) is None
    )


def _most_fused_tokens(gpu: Gpu, weight: StoredWeight, segments: int | None) -> int:
    """The largest batch for a kernel that decodes the weight where it multiplies it."""
    (rows, columns), is_hopper = weight.shape, gpu.arch == tiles.HOPPER
    if rows % 4 or not (weight.has_wgmma_kernel if is_hopper else gpu.arch >= plain_gemm.MIN_ARCH):
        return 0
    if segments is not None:
        is_whole_tiles = tiles.segment_columns(columns, segments) % tiles.TILE_COLUMNS == 0
        return (_MOST_TREE_TOKENS if is_hopper else _MOST_WIDE_TREE_TOKENS) if is_whole_tiles else 0
    is_sm_100 = tiles.architecture(gpu.arch) is tiles.TABLE[100]
    most = _MOST_WIDE_TOKENS_ON_SM_100 if is_sm_100 else _MOST_WIDE_TOKENS
    most = MOST_TOKENS if is_hopper else most
    return min(most, CALIBRATED_MOST_TOKENS.get((gpu, rows, columns), most))


def choose(
    gpu: Gpu, gemm: Gemm
) -> Tile | plain_gemm.Schedule | sm90_packed_gemm.Schedule | sm80_packed_gemm.Schedule | Step:
    """A tile is the decode kernel's."""
    x, weights, (out, *_), segments, constant = gemm
    (tokens, columns), weight = x.shape, weights[0]
    kinds = {type(each) for each in weights if isinstance(each, StoredWeight)}
    # Only the decode kernel can tell whether a lossy weight or its original is the current one.
    is_decode = _is_decode(gpu, tokens, segments) or not all(kind.is_lossless for kind in kinds)
    is_decode &= all(map(operands.has_dense_rows, weights))
    if len(kinds) > 1 or len(weights) > (decode_gemm.MOST_WEIGHTS if is_decode else 1):
        return Step.APART
    if is_decode:
        is_full = tiles.token_class(tokens) == MAX_DECODE_TOKENS
        if is_full and len(weights) == 1 and decodes_by_wgmma(gpu, x, weight, segments):
            return sm90_packed_gemm.choose_schedule(gpu, tokens, weight.shape[0], columns, segments)
        rows, early = sum(each.shape[0] for each in weights), constant and not kinds
        tile = tiles.for_linear(gpu, tokens, rows, columns, segments or SEGMENTS, early=early)
        return tiles.in_force(gpu, "linear", tokens, tile)
    if isinstance(weight, Tensor):
        return (
            plain_gemm.choose_schedule(gpu, x, weight, out, segments) if segments else Step.CUBLAS
        )
    if weight.original is not None:
        return Step.ORIGINAL
    if tokens <= _most_fused_tokens(gpu, weight, segments):
        sizes = gpu, tokens, weight.shape[0], columns, segments
        if gpu.arch == tiles.HOPPER and can_map(operands.dense_rows(x)):
            return sm90_packed_gemm.choose_schedule(*sizes)
        if gpu.arch != tiles.HOPPER and operands.is_aligned(operands.dense_rows(x)):
            return sm80_packed_gemm.choose_schedule(*sizes)
    return Step.UNPACK


def choose_gated(
    gpu: Gpu, kernel: str, tokens: int, table: Callable[[Gpu, int], Tile], size: str | None
) -> Tile | None:
    """For the gated residual's GEMMs. None is the large-batch kernel."""
    tile = table(gpu, tiles.token_class(tokens))
    if size is not None:
        return tiles.resized(gpu, tile, envs.parse_tile_size(size))
    return tiles.in_force(gpu, kernel, tokens, tile) if _is_decode(gpu, tokens, SEGMENTS) else None


def band_rows(rows: int, columns: int) -> int:
    """How many rows are unpacked at a time, where a batch needs that."""
    return 128 * ceil_div(rows, 128 * ceil_div(2 * rows * columns, _SCRATCH_BYTES))


def _prepare_unpacked(device: int, gemm: Gemm) -> Callable[..., None]:
    """In equal bands. The allocator hands every band, of every layer, the same block."""
    x, (weight,), (out,), segments, _ = gemm
    (rows, columns), steps = weight.shape, []
    height = band_rows(rows, columns)
    for start in range(0, rows, height):
        band, shape = slice(start, start + height), (min(height, rows - start), columns)
        plain = unpack.empty(shape, weight.dtype, "meta")
        part = torch.empty((len(x), shape[0]), dtype=out.dtype, device="meta")
        multiply = prepare(device, Gemm(x, [plain], [part], segments))
        steps.append((band, unpack.prepare(device, weight, shape, start), multiply))

    def fill(x: Tensor, weight: StoredWeight, bias: Tensor | None, out: Tensor) -> None:
        for band, unpack_band, multiply in steps:
            part = target = out if height >= rows else operands.as_rows(out)[:, band]
            # Only cuBLAS takes a stride, and it fuses no bias then.
            if (segments or bias is not None) and not part.is_contiguous():
                target = part.new_empty(part.shape)
            multiply(x, [unpack_band(weight)], None if bias is None else bias[band], [target])
            if target is not part:
                part.copy_(target)

    return fill


def _prepare_apart(device: int, gemm: Gemm) -> Fill:
    weights, outs = gemm.weights, gemm.outs
    step = decode_gemm.MOST_WEIGHTS if len(weights) > decode_gemm.MOST_WEIGHTS else 1
    groups = [slice(start, start + step) for start in range(0, len(weights), step)]
    fills = [prepare(device, gemm._replace(weights=weights[g], outs=outs[g])) for g in groups]

    def fill(x: Tensor, weights: Any, bias: Tensor | None, outs: Sequence[Tensor]) -> None:
        for group, each in zip(groups, fills, strict=True):
            each(x, weights[group], bias, outs[group])

    return fill


def prepare(device: int | None, gemm: Gemm, choice: Any = None) -> Fill:
    """Compiles and loads what the choice needs. A device of None is the CPU."""
    x, (weight, *_), (out, *_), segments, _ = gemm
    if device is None:
        return partial(summation.fill_on_cpu, segments or SEGMENTS)
    one: Callable[[Tensor, Any, Tensor | None, Tensor], None]
    match choice := choice or choose(devices.gpu(device), gemm):
        case Tile():
            return decode_gemm.prepare(device, x, gemm.weights, gemm.outs, choice)
        case Step.APART:
            return _prepare_apart(device, gemm)
        case Step.ORIGINAL:
            plain: Any = prepare(device, gemm._replace(weights=[weight.original]))
            return lambda x, weights, *rest: plain(x, [operands.plain_form(weights[0])], *rest)
        case Step.UNPACK:
            one = _prepare_unpacked(device, gemm)
        case Step.CUBLAS:
            one = partial(cublas.gemm, devices.gpu(device).arch)
        case plain_gemm.Schedule():
            one = plain_gemm.prepare(device, x, weight, out, segments or SEGMENTS, choice)
        case sm90_packed_gemm.Schedule():
            one = sm90_packed_gemm.prepare(device, x, weight, out, choice)
        case sm80_packed_gemm.Schedule():
            one = sm80_packed_gemm.prepare(device, x, weight, out, choice)
    return lambda x, weights, bias, outs: one(x, weights[0], bias, outs[0])


def preload(weight: Weight, segments: int | None, *, fp32: bool = False) -> None:
    """Compiles what any dense batch on this weight will need, so that no request waits for it."""
    device = devices.index_of(weight if isinstance(weight, Tensor) else weight.data)
    for tokens in BATCHES if device is not None else ():
        x = torch.empty((tokens, weight.shape[1]), dtype=weight.dtype, device="meta")
        out = x.new_empty((tokens, weight.shape[0]), dtype=torch.float32 if fp32 else x.dtype)
        prepare(device, Gemm(x, [weight], [out], segments))
