"""The order of summation, and the CPU GEMM that follows it. csrc/gemm/core.cuh is the GPU's."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kernel_routes.formats import stored, tiling
from kernel_routes.kernels.operands import Weight
from kernel_routes.tiles import SEGMENTS, STEP_COLUMNS, segment_columns

SHARD_COUNTS = (1, 2, 4, 8)


def check_shards(shards: int) -> None:
    if shards not in SHARD_COUNTS:
        raise ValueError(f"A sum can be split over 1, 2, 4 or 8 shards, not {shards}.")


def can_be_sharded(columns: int) -> bool:
    """Whether equal shards of this whole K are subtrees."""
    return columns % (SEGMENTS * STEP_COLUMNS) == 0


def segments_of_shard(columns: int, shards: int) -> int:
    """How many segments one of `shards` equal parts of K holds. It must be a whole subtree."""
    check_shards(shards)
    if shards > 1 and not can_be_sharded(columns * shards):
        raise ValueError(
            f"A sum over {columns * shards} columns cannot be split: "
            f"the width must be a multiple of {SEGMENTS * STEP_COLUMNS}."
        )
    return SEGMENTS // shards


def tree_sum(partials: Tensor) -> Tensor:
    """Sums the first dimension, a power of two, by a balanced tree of neighbours."""
    while len(partials) > 1:
        partials = partials[0::2] + partials[1::2]
    return partials[0]


def padded_tree_sum(terms: Tensor) -> Tensor:
    """`tree_sum` for any number of terms. Zeros at the end change nothing."""
    while len(terms) > 1:
        pairs = terms[0:-1:2] + terms[1::2]
        terms = torch.cat((pairs, terms[-1:])) if len(terms) % 2 else pairs
    return terms[0] + 0.0


def _by_position(matrix: Tensor, segments: int) -> Tensor:
    """[rows, K] -> FP32 [position in segment, segment, rows]"""
    rows, columns = matrix.shape
    padding = segments * segment_columns(columns, segments) - columns
    padded = torch.nn.functional.pad(matrix, (0, padding))
    return padded.t().contiguous().view(segments, -1, rows).transpose(0, 1).float()


def cpu_gemm(x: Tensor, weight: Tensor, segments: int = SEGMENTS) -> Tensor:
    """FP32 x @ weight.T. BLAS picks its order by shape and thread count, so it will not do."""
    partials = x.new_zeros((segments, len(x), len(weight)), dtype=torch.float32)
    inputs, weights = _by_position(x, segments), _by_position(weight, segments)
    for left, right in zip(inputs.unsqueeze(3), weights.unsqueeze(2), strict=True):
        partials += left * right
    return tree_sum(partials)


def _bands(weight: Weight) -> Iterator[tuple[tiling.Band, Tensor]]:
    if isinstance(weight, Tensor):
        return ((band, weight[band]) for band, _ in tiling.bands(weight.shape, weight.device))
    return stored.unpack_bands(weight)


def fill_on_cpu(
    segments: int, x: Tensor, weights: Sequence[Weight], bias: Tensor | None, outs: Sequence[Tensor]
) -> None:
    for weight, out in zip(weights, outs, strict=True):
        for (rows,), values in _bands(weight):
            sums = cpu_gemm(x, values, segments)
            out.view(len(x), -1)[:, rows] = sums if bias is None else sums + bias[rows]
