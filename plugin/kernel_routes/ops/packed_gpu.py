"""Which kernel takes which batch on a packed weight."""

import torch
from torch import Tensor

from kernel_routes.cuda.device import gpu
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.cuda.tensor_map import can_map
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.ops import gemm_cuda, linear_cuda, packed_cuda
from kernel_routes.ops.projection import PreparedLaunch, Projection
from kernel_routes.tiles import (
    HOPPER,
    MAX_DECODE_TOKENS,
    SEGMENTS,
    TILE_COLUMNS,
    ceil_div,
    segment_columns,
)

_SCRATCH_BYTES = 256 << 20
# Beyond these, unpacking first costs less: in any order of summation, and in the tree's.
_MOST_TOKENS, _MOST_TREE_TOKENS = 5120, 256


def _most_tokens_in_registers(weight: PackedWeight, segments: int | None) -> int:
    """The largest batch that gemm_packed.cu takes."""
    rows, columns = weight.shape
    if gpu(weight.data.get_device()).arch != HOPPER or rows % 4 or weight.original is not None:
        return 0
    if segments is None:
        return _MOST_TOKENS
    return 0 if segment_columns(columns, segments) % TILE_COLUMNS else _MOST_TREE_TOKENS


def _band_rows(weight: PackedWeight) -> int:
    """Equal bands, each small enough for the scratch."""
    rows, columns = weight.shape
    return 128 * ceil_div(rows, 128 * ceil_div(2 * rows * columns, _SCRATCH_BYTES))


def _fill_from_plain(x: Tensor, planned: Projection, segments: int | None) -> None:
    out, weight, bias = planned
    assert isinstance(weight, Tensor)
    if segments is not None:
        dense = out if out.is_contiguous() else out.new_empty(out.shape)
        gemm_cuda.launch(x, Projection(dense, weight, bias), segments)
        if dense is not out:
            out.copy_(dense)
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def batch_class(tokens: int) -> int:
    """Batches of one class take the same kernel and grid."""
    step = 1 if tokens <= MAX_DECODE_TOKENS else packed_cuda.TOKEN_STEP
    return step * ceil_div(tokens, step)


def prepare(x: Tensor, planned: Projection, segments: int | None) -> PreparedLaunch | None:
    """For x's class of batches, if a single launch serves it."""
    weight, device, tokens = planned.weight, x.get_device(), len(x)
    assert isinstance(weight, PackedWeight)
    if segments is not None:
        gemm_cuda.require_support(device)
    if tokens <= MAX_DECODE_TOKENS:
        tile = linear_cuda.tile_for(device, tokens, [weight], segments or SEGMENTS)
        return linear_cuda.prepare(x, planned, tile)
    if tokens <= _most_tokens_in_registers(weight, segments) and can_map(x):
        schedule = packed_cuda.choose_schedule(gpu(device), tokens, *weight.shape, segments)
        return packed_cuda.prepare_gemm(x, planned, schedule)
    return None


def fill(x: Tensor, planned: Projection, segments: int | None) -> None:
    out, weight, bias = planned
    assert isinstance(weight, PackedWeight)
    rows = weight.shape[0]
    x, out = x if x.stride(1) == 1 else x.contiguous(), out.view(len(x), rows)
    if launch := prepare(x, planned, segments):
        launch(x, bias, out)
    elif weight.original is not None:  # It is right even where the packed form is out of date.
        _fill_from_plain(x, Projection(out, weight.original, bias), segments)
    else:
        # The allocator hands every band, of every layer, the same block.
        for begin in range(0, rows, _band_rows(weight)):
            band = slice(begin, min(begin + _band_rows(weight), rows))
            plain = packed_cuda.unpack_rows(weight, band.start, band.stop)
            biases = None if bias is None else bias[band]
            _fill_from_plain(x, Projection(out[:, band], plain, biases), segments)
            del plain


def preload(weight: PackedWeight, segments: int | None, *, fp32: bool = False) -> None:
    """Compiles what any batch on this weight will need, so that no request waits for it."""
    if not weight.data.is_cuda:
        return
    device = weight.data.get_device()
    linear_cuda.preload([weight], MAX_DECODE_TOKENS, segments or SEGMENTS)
    load_kernel(packed_cuda.unpack_spec(weight.dtype), device)
    most = _most_tokens_in_registers(weight, segments)
    for schedule in packed_cuda.chosen_schedules(gpu(device), most, *weight.shape, segments):
        load_kernel(packed_cuda.gemm_spec(schedule, weight.dtype, fp32=fp32), device)
    if segments is not None:
        rows = min(_band_rows(weight), weight.shape[0])
        band = weight.data.new_empty((rows, weight.shape[1]), dtype=weight.dtype)
        gemm_cuda.preload(band if weight.original is None else weight.original, segments, fp32=fp32)
