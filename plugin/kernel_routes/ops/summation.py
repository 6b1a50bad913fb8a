"""The order of summation, and the CPU product that follows it. csrc/core.cuh is the GPU's."""

import torch
from torch import Tensor

SEGMENTS = 8
STEP_COLUMNS = 16


def segment_columns(columns: int) -> int:
    """K is cut into SEGMENTS runs of this length, the last ones padded with zeros."""
    return -(-columns // (SEGMENTS * STEP_COLUMNS)) * STEP_COLUMNS


def join(partials: Tensor) -> Tensor:
    """Sums the first dimension, a power of two, by a balanced tree of neighbours."""
    while len(partials) > 1:
        partials = partials[0::2] + partials[1::2]
    return partials[0]


def _by_position(matrix: Tensor) -> Tensor:
    """[rows, K] -> FP32 [position in segment, segment, rows]"""
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, SEGMENTS * segment_columns(columns) - columns))
    return padded.t().contiguous().view(SEGMENTS, -1, rows).transpose(0, 1).float()


def cpu_product(x: Tensor, weight: Tensor) -> Tensor:
    """FP32 x @ weight.T. BLAS picks its order by shape and thread count, so it will not do."""
    partials = x.new_zeros((SEGMENTS, len(x), len(weight)), dtype=torch.float32)
    for inputs, weights in zip(
        _by_position(x).unsqueeze(3), _by_position(weight).unsqueeze(2), strict=True
    ):
        partials += inputs * weights
    return join(partials)
