"""The ops, for CPU and CUDA tensors. They need PyTorch and know no engine."""

from kernel_routes.formats.packed import PackedWeight, PatchOverflowError, pack, repack, unpack
from kernel_routes.ops.linear import packed_linear, plain_linear

__all__ = [
    "PackedWeight",
    "PatchOverflowError",
    "pack",
    "packed_linear",
    "plain_linear",
    "repack",
    "unpack",
]
