"""The ops, for CPU and CUDA tensors. They need PyTorch and know no engine."""

from kernel_routes.formats.fp13 import Fp13Weight, pack_fp13
from kernel_routes.formats.packed import PackedWeight, PatchOverflowError, pack
from kernel_routes.formats.stored import UnfitWeightError, repack, unpack
from kernel_routes.ops.aux_gemv import aux_gemv
from kernel_routes.ops.linear import packed_linear, plain_linear

__all__ = [
    "Fp13Weight",
    "PackedWeight",
    "PatchOverflowError",
    "UnfitWeightError",
    "aux_gemv",
    "pack",
    "pack_fp13",
    "packed_linear",
    "plain_linear",
    "repack",
    "unpack",
]
