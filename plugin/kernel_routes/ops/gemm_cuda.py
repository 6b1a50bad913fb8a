"""Arguments and launch of the large-batch kernels, csrc/gemm_hopper.cu and csrc/gemm.cu."""

import ctypes
import functools
from ctypes import c_char, c_int, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.device import gpu
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.cuda.tensor_map import TensorMap, can_map, tensor_map
from kernel_routes.errors import RouteError
from kernel_routes.ops import join
from kernel_routes.ops.linear_cuda import Matrix, is_aligned, matrix
from kernel_routes.ops.projection import Projection
from kernel_routes.tiles import HOPPER, TILE_ROWS, Gpu, ceil_div, segment_columns

MIN_ARCH = 80
_BOX_SIDE = 64
_BOX_BYTES = 2 * _BOX_SIDE**2
_TILE_ROWS = 128
_SHORTEST_SPLIT = 512  # Columns of K. A shorter one does not repay the launch that joins them.


class Product(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int) for name in ("rows", "columns", "depth", "segment_depth", "splits")
    )


class PortableArguments(ctypes.Structure):
    _fields_ = (
        ("a", Matrix),
        ("b", Matrix),
        ("product", Product),
        ("bias", c_void_p),
        ("out", c_void_p),
    )


class HopperArguments(ctypes.Structure):
    _fields_ = (
        ("a", TensorMap),
        ("b", TensorMap),
        ("out", TensorMap),
        ("product", Product),
        ("bias", c_void_p),
        ("padding", c_char * 32),
    )


@dataclass(frozen=True)
class Schedule:
    """How a product is spread over the GPU. Like a tile, it never changes a bit."""

    splits: int = 1  # Blocks that share one output tile's K, each taking a subtree.
    # Hopper's kernel, with this many rows and columns of blocks in a cluster. None: the other.
    cluster: tuple[int, int] | None = None


def choose_schedule(
    device: Gpu, rows: int, columns: int, depth: int, segments: int, *, mappable: bool
) -> Schedule:
    cluster = None
    if device.arch == HOPPER and mappable:
        cluster = (2, 1) if ceil_div(rows, _TILE_ROWS) % 2 == 0 else (1, 2)
    tiles = ceil_div(rows, _TILE_ROWS) * ceil_div(columns, _TILE_ROWS if cluster else _BOX_SIDE)
    most = min(segments, device.multiprocessors // tiles, depth // _SHORTEST_SPLIT)
    return Schedule(1 << max(most, 1).bit_length() - 1, cluster)


@functools.cache
def kernel_spec(
    cluster: tuple[int, int] | None,
    dtype: torch.dtype,
    transposed: tuple[bool, bool],
    segments: int,
    *,
    fp32: bool,
    aligned: bool = True,
) -> KernelSpec:
    macros: dict[str, int] = {
        "FP16": dtype == torch.float16,
        "A_TRANSPOSED": transposed[0],
        "B_TRANSPOSED": transposed[1],
        "OUT_FP32": fp32,
        "SEGMENTS": segments,
    }
    if cluster is None:
        macros |= {"STAGES": 3, "ALIGNED": aligned}
        return KernelSpec("gemm", tuple(macros.items()), 256, macros["STAGES"] * 3 * _BOX_BYTES)
    macros |= {"STAGES": 5, "CLUSTER_ROWS": cluster[0], "CLUSTER_COLUMNS": cluster[1]}
    ring, scratch, barriers = macros["STAGES"] * 4 * _BOX_BYTES, 4 * _TILE_ROWS**2, 1024
    shared_bytes = ring + scratch + barriers
    return KernelSpec("gemm_hopper", tuple(macros.items()), 384, shared_bytes, arch_specific=True)


def _as_stored(operand: Tensor) -> tuple[Tensor, bool]:
    """The view that has contiguous rows, and whether that is the operand's transpose."""
    return (operand, False) if operand.stride(1) == 1 else (operand.T, True)


def _with_a_dense_side(operand: Tensor) -> Tensor:
    if 1 in operand.stride():
        return operand
    return operand.clone(memory_format=torch.contiguous_format)


def _schedule_for(x: Tensor, weight: Tensor, segments: int, out_row_bytes: int) -> Schedule:
    mappable = out_row_bytes % 16 == 0 and all(can_map(_as_stored(t)[0]) for t in (x, weight))
    sizes = len(x), len(weight), x.shape[1], segments
    return choose_schedule(gpu(x.get_device()), *sizes, mappable=mappable)


def _fill(
    target: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    segments: int,
    cluster: tuple[int, int] | None,
) -> None:
    """`target` is dense: [splits, rows, columns]."""
    (a, a_transposed), (b, b_transposed) = _as_stored(x), _as_stored(weight)
    (splits, rows, columns), depth, device = target.shape, x.shape[1], x.get_device()
    segment_depth = segment_columns(depth, segments)
    product = Product(rows, columns, depth, segment_depth, splits)
    bias_address = None if bias is None else bias.data_ptr()

    arguments: ctypes.Structure
    if cluster:
        maps = tensor_map(a, _BOX_SIDE), tensor_map(b, _BOX_SIDE), tensor_map(target, TILE_ROWS)
        arguments, aligned = HopperArguments(*maps, product, bias_address), True
        tiles = ceil_div(rows, cluster[0] * _TILE_ROWS) * ceil_div(columns, cluster[1] * _TILE_ROWS)
        blocks = cluster[0] * cluster[1]
        grid = min(tiles * splits, gpu(device).multiprocessors // blocks) * blocks, 1
    else:
        operands = matrix(a), matrix(b)
        arguments = PortableArguments(*operands, product, bias_address, target.data_ptr())
        aligned = all(map(is_aligned, operands))
        grid = ceil_div(rows, _TILE_ROWS) * ceil_div(columns, _BOX_SIDE), splits
    transposed, fp32 = (a_transposed, b_transposed), target.dtype == torch.float32
    spec = kernel_spec(cluster, x.dtype, transposed, segments // splits, fp32=fp32, aligned=aligned)
    load_kernel(spec, device).launch(grid, arguments)


def require_support(device: int) -> None:
    if gpu(device).arch < MIN_ARCH:
        raise RouteError(f"The deterministic ops need an NVIDIA GPU of sm_{MIN_ARCH} or later.")


def launch(x: Tensor, planned: Projection, segments: int, schedule: Schedule | None = None) -> None:
    """Either operand may be a transposed view."""
    out, weight, bias = planned
    assert isinstance(weight, Tensor)
    x, weight = _with_a_dense_side(x), _with_a_dense_side(weight)
    schedule = schedule or _schedule_for(x, weight, segments, len(weight) * out.itemsize)
    if schedule.splits == 1:
        _fill(out.view(1, len(x), len(weight)), x, weight, bias, segments, schedule.cluster)
        return
    sums = out.new_empty((schedule.splits, len(x), len(weight)), dtype=torch.float32)
    _fill(sums, x, weight, None, segments, schedule.cluster)
    join.launch(sums, bias, out)


def partial_sums(x: Tensor, weight: Tensor, segments: int, splits: int) -> Tensor:
    """FP32 [splits, rows, columns], for a kernel that finishes the tree itself."""
    sums = x.new_empty((splits, len(x), len(weight)), dtype=torch.float32)
    cluster = _schedule_for(x, weight, segments, len(weight) * sums.itemsize).cluster
    _fill(sums, x, weight, None, segments, cluster)
    return sums


def preload(weight: Tensor, segments: int, *, fp32: bool) -> None:
    """For dense, aligned activations of any batch size."""
    device, (columns, depth) = weight.get_device(), weight.shape
    mappable = can_map(weight) and depth % 8 == 0 and columns % (4 if fp32 else 8) == 0
    aligned = is_aligned(matrix(weight))
    batches = range(_TILE_ROWS, _TILE_ROWS * (gpu(device).multiprocessors + 2), _TILE_ROWS)
    for schedule in {
        choose_schedule(gpu(device), rows, columns, depth, segments, mappable=mappable)
        for rows in batches
    }:
        splits = schedule.splits
        kind = schedule.cluster, weight.dtype, (False, False), segments // splits
        load_kernel(kernel_spec(*kind, fp32=fp32 or splits > 1, aligned=aligned), device)
        if splits > 1:
            join.preload(splits, weight.dtype, device)
