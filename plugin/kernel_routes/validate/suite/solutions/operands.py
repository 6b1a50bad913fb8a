"""What adapters do to operands before a kernel sees them."""

import torch
from torch import Tensor


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def dense(*tensors: Tensor) -> list[Tensor]:
    """Contiguous and aligned, as the engines hand tensors to the kernels that need that."""
    return [x if _is_dense(x) else x.clone(memory_format=torch.contiguous_format) for x in tensors]
