"""csrc/gemm/sm90_gemm.cu and csrc/gemm/sm80_gemm.cu, for large batches on plain weights."""

import ctypes
from collections.abc import Callable
from ctypes import c_char, c_int, c_void_p
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch, tensor_map
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.tensor_map import TensorMap
from kernel_routes.kernels.gemm import reduce_partials
from kernel_routes.kernels.operands import Matrix, address_of, is_aligned, matrix, pointers
from kernel_routes.tiles import HOPPER, SEGMENTS, TILE_ROWS, Gpu, ceil_div, segment_columns

Fill = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]  # x, the weight, the bias, out.
# The rows and columns of blocks in a cluster of sm90_gemm. None asks for sm80_gemm.
Cluster = tuple[int, int] | None
MIN_ARCH = 80
_BOX_SIDE = 64
_BOX_BYTES = 2 * _BOX_SIDE**2
BLOCK_ROWS = 128


class Gemm(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int) for name in ("rows", "columns", "depth", "segment_depth", "splits")
    )


class Sm80Arguments(ctypes.Structure):
    _fields_ = (("a", Matrix), ("b", Matrix), ("gemm", Gemm), *pointers("bias", "out"))


class Sm90Arguments(ctypes.Structure):
    _fields_ = (
        *((name, TensorMap) for name in ("a", "b", "out")),
        ("gemm", Gemm),
        ("bias", c_void_p),
        ("padding", c_char * 32),
    )


class Block(NamedTuple):
    """A block of sm80_gemm. It has 128 rows."""

    columns: int
    stages: int
    # At 128 columns, the top of a deep tree is in memory: shared memory, or else the stack.
    shares_top: bool = False

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * (BLOCK_ROWS + self.columns) * 2 * _BOX_SIDE
        return ring + self.shares_top * 4 * BLOCK_ROWS * self.columns


def default_block(device: Gpu, segments: int, *, aligned: bool) -> Block:
    """The widest block whose registers hold a tree of so many segments."""
    # Unaligned copies need more registers, and so does a whole tree on Blackwell.
    if not aligned or (device.arch > HOPPER and segments == SEGMENTS):
        return Block(_BOX_SIDE, 3)
    roomy = Block(BLOCK_ROWS, 3, shares_top=segments >= 4)
    return roomy if roomy.shared_bytes <= device.shared_bytes else roomy._replace(shares_top=False)


@dataclass(frozen=True)
class Schedule:
    """How a GEMM is spread over the GPU. Like a tile, it never changes a bit."""

    splits: int = 1  # Blocks that share one output tile's K, each taking a subtree.
    cluster: Cluster = None
    block: Block | None = None  # In place of `default_block`'s.

    def can_fill(self, out: Tensor) -> bool:
        """Whether that matrix may be some of a wider one's columns."""
        return self.cluster is not None and self.splits == 1 and tensor_map.can_map(out)


def kernel_spec(
    config: tuple[int, int] | Block,
    dtype: torch.dtype,
    transposed: tuple[bool, bool],
    segments: int,
    *,
    fp32: bool,
    aligned: bool = True,
    out_in_fours: bool = True,
) -> KernelSpec:
    """A cluster's shape asks for sm90_gemm, and a `Block` for sm80_gemm."""
    macros: dict[str, int] = {
        "FP16": dtype == torch.float16,
        "A_TRANSPOSED": transposed[0],
        "B_TRANSPOSED": transposed[1],
        "OUT_FP32": fp32,
        "SEGMENTS": segments,
    }
    if isinstance(config, Block):
        macros |= {
            "COLUMNS": config.columns,
            "STAGES": config.stages,
            "TOP_IS_SHARED": config.shares_top,
        }
        macros |= {"ALIGNED": aligned, "OUT_IN_FOURS": out_in_fours}
        return KernelSpec("sm80_gemm", tuple(macros.items()), 256, config.shared_bytes)
    macros |= {"STAGES": 5, "CLUSTER_ROWS": config[0], "CLUSTER_COLUMNS": config[1]}
    ring = macros["STAGES"] * 4 * _BOX_BYTES
    scratch = 4 * BLOCK_ROWS**2
    barriers = 1024
    shared_bytes = ring + scratch + barriers
    return KernelSpec("sm90_gemm", tuple(macros.items()), 384, shared_bytes, arch_specific=True)


def _with_a_dense_side(operand: Tensor) -> Tensor:
    if 1 in operand.stride():
        return operand
    return operand.clone(memory_format=torch.contiguous_format)


def as_row_major(operand: Tensor) -> tuple[Tensor, bool]:
    """The view that has contiguous rows, and whether that is the operand's transpose."""
    operand = _with_a_dense_side(operand)
    return (operand, False) if operand.stride(1) == 1 else (operand.T, True)


def prepare_sums(
    device: int,
    x: Tensor,
    weight: Tensor,
    sums: Tensor,
    segments: int,
    cluster: Cluster,
    block: Block | None = None,
) -> Fill:
    """`sums` is [splits, rows, columns], and dense unless there is a cluster.

    Either operand may be a transposed view.
    """
    a, a_transposed = as_row_major(x)
    b, b_transposed = as_row_major(weight)
    splits, rows, columns = sums.shape
    depth = x.shape[1]
    gemm = Gemm(rows, columns, depth, segment_columns(depth, segments), splits)
    variant = x.dtype, (a_transposed, b_transposed), segments // splits
    fp32 = sums.dtype == torch.float32
    if cluster:
        spec = kernel_spec(cluster, *variant, fp32=fp32)
        tiles = ceil_div(rows, cluster[0] * BLOCK_ROWS) * ceil_div(columns, cluster[1] * BLOCK_ROWS)
        blocks = cluster[0] * cluster[1]
        grid = min(tiles * splits, devices.gpu(device).multiprocessors // blocks) * blocks, 1
        maps = {
            "a": tensor_map.encoder(device, a, _BOX_SIDE),
            "b": tensor_map.encoder(device, b, _BOX_SIDE),
            "out": tensor_map.encoder(device, sums, TILE_ROWS),
        }
        run = launch.prepare(spec, device, grid, Sm90Arguments(gemm=gemm), "bias", **maps)
    else:
        aligned = is_aligned(a) and is_aligned(b)
        block = block or default_block(devices.gpu(device), segments // splits, aligned=aligned)
        spec = kernel_spec(
            block, *variant, fp32=fp32, aligned=aligned, out_in_fours=columns % 4 == 0
        )
        grid = ceil_div(rows, BLOCK_ROWS) * ceil_div(columns, block.columns), splits
        arguments = Sm80Arguments(matrix(a), matrix(b), gemm)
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
    cluster, block = schedule.cluster, schedule.block
    if schedule.splits == 1:
        return prepare_sums(device, x, weight, out.view(shape), segments, cluster, block)
    sums = torch.empty(shape, dtype=torch.float32, device="meta")
    multiply = prepare_sums(device, x, weight, sums, segments, cluster, block)
    return reduce_partials.after(multiply, device, sums, out, x.dtype)
