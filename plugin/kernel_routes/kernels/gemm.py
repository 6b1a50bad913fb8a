"""csrc/gemm_hopper.cu and csrc/gemm.cu, for large batches on plain weights."""

import ctypes
from collections.abc import Callable
from ctypes import c_char, c_int, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch, tensor_map
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.tensor_map import TensorMap
from kernel_routes.errors import RouteError
from kernel_routes.kernels import join, operands
from kernel_routes.kernels.operands import Matrix, address_of, is_aligned, matrix, pointers
from kernel_routes.tiles import HOPPER, TILE_ROWS, Gpu, ceil_div, segment_columns

Fill = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]  # x, the weight, the bias, out.
# Hopper's kernel, with this many rows and columns of blocks in a cluster. None: the other.
Cluster = tuple[int, int] | None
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
    _fields_ = (("a", Matrix), ("b", Matrix), ("product", Product), *pointers("bias", "out"))


class HopperArguments(ctypes.Structure):
    _fields_ = (
        *((name, TensorMap) for name in ("a", "b", "out")),
        ("product", Product),
        ("bias", c_void_p),
        ("padding", c_char * 32),
    )


@dataclass(frozen=True)
class Schedule:
    """How a product is spread over the GPU. Like a tile, it never changes a bit."""

    splits: int = 1  # Blocks that share one output tile's K, each taking a subtree.
    cluster: Cluster = None


def choose_schedule(device: Gpu, x: Tensor, weight: Tensor, out: Tensor, segments: int) -> Schedule:
    if device.arch < MIN_ARCH:
        raise RouteError(f"The deterministic ops need an NVIDIA GPU of sm_{MIN_ARCH} or later.")
    (rows, depth), columns, cluster = x.shape, len(weight), None
    mappable = all(tensor_map.can_map(_as_stored(operand)[0]) for operand in (x, weight))
    if device.arch == HOPPER and mappable and columns * out.itemsize % 16 == 0:
        cluster = (2, 1) if ceil_div(rows, _TILE_ROWS) % 2 == 0 else (1, 2)
    tiles = ceil_div(rows, _TILE_ROWS) * ceil_div(columns, _TILE_ROWS if cluster else _BOX_SIDE)
    most = min(segments, device.multiprocessors // tiles, depth // _SHORTEST_SPLIT)
    return Schedule(1 << max(most, 1).bit_length() - 1, cluster)


def kernel_spec(
    cluster: Cluster,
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


def _with_a_dense_side(operand: Tensor) -> Tensor:
    if 1 in operand.stride():
        return operand
    return operand.clone(memory_format=torch.contiguous_format)


def _as_stored(operand: Tensor) -> tuple[Tensor, bool]:
    """The view that has contiguous rows, and whether that is the operand's transpose."""
    operand = _with_a_dense_side(operand)
    return (operand, False) if operand.stride(1) == 1 else (operand.T, True)


def prepare_sums(
    device: int, x: Tensor, weight: Tensor, sums: Tensor, segments: int, cluster: Cluster
) -> Fill:
    """`sums` is dense: [splits, rows, columns]. Either operand may be a transposed view."""
    (a, a_transposed), (b, b_transposed) = _as_stored(x), _as_stored(weight)
    (splits, rows, columns), depth = sums.shape, x.shape[1]
    product = Product(rows, columns, depth, segment_columns(depth, segments), splits)
    kind = cluster, x.dtype, (a_transposed, b_transposed), segments // splits
    aligned = bool(cluster) or (is_aligned(a) and is_aligned(b))
    spec = kernel_spec(*kind, fp32=sums.dtype == torch.float32, aligned=aligned)
    if cluster:
        tiles = ceil_div(rows, cluster[0] * _TILE_ROWS) * ceil_div(columns, cluster[1] * _TILE_ROWS)
        blocks = cluster[0] * cluster[1]
        grid = min(tiles * splits, devices.gpu(device).multiprocessors // blocks) * blocks, 1
        boxes = ("a", a, _BOX_SIDE), ("b", b, _BOX_SIDE), ("out", sums, TILE_ROWS)
        maps = {name: tensor_map.encoder(device, tensor, lines) for name, tensor, lines in boxes}
        run = launch.prepare(spec, device, grid, HopperArguments(product=product), "bias", **maps)
    else:
        grid = ceil_div(rows, _TILE_ROWS) * ceil_div(columns, _BOX_SIDE), splits
        arguments = PortableArguments(matrix(a), matrix(b), product)
        run = launch.prepare(spec, device, grid, arguments, "bias", "a.data", "b.data", "out")
    needs_copy = 1 not in x.stride() or 1 not in weight.stride()

    def fill(x: Tensor, weight: Tensor, bias: Tensor | None, sums: Tensor) -> None:
        if needs_copy:
            x, weight = _with_a_dense_side(x), _with_a_dense_side(weight)
        run(address_of(bias), x.data_ptr(), weight.data_ptr(), sums.data_ptr())

    return fill


def prepare(
    device: int, x: Tensor, weight: Tensor, out: Tensor, segments: int, schedule: Schedule
) -> Fill:
    shape = schedule.splits, len(x), len(weight)
    if schedule.splits == 1:
        return prepare_sums(device, x, weight, out.view(shape), segments, schedule.cluster)
    sums = torch.empty(shape, dtype=torch.float32, device="meta")
    multiply = prepare_sums(device, x, weight, sums, segments, schedule.cluster)
    finish, allocate = join.prepare(device, sums, out, x.dtype), operands.allocator(sums)

    def fill(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        (sums,) = allocate(out)
        multiply(x, weight, None, sums)
        finish(sums, bias, out)

    return fill
