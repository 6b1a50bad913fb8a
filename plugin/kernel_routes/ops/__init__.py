"""The ops, for CPU and CUDA tensors. They need PyTorch and know no engine."""

from kernel_routes.formats.fp13 import Fp13Weight
from kernel_routes.formats.kv_pool import OverflowPoolFullError
from kernel_routes.formats.packed import PackedWeight, PatchOverflowError
from kernel_routes.formats.stored import UnfitWeightError
from kernel_routes.ops.activation import gelu_tanh_and_mul, silu_and_mul
from kernel_routes.ops.collectives import deterministic_all_reduce, deterministic_reduce_scatter
from kernel_routes.ops.deterministic_experts import deterministic_experts
from kernel_routes.ops.deterministic_ffn import DeterministicFFN, deterministic_ffn
from kernel_routes.ops.deterministic_linear import deterministic_linear
from kernel_routes.ops.exact_topk import topk
from kernel_routes.ops.experts import fused_experts
from kernel_routes.ops.gated_delta_net import DeltaNetStates, advance_delta_net
from kernel_routes.ops.gated_residual import gated_residual_down, gated_residual_mix
from kernel_routes.ops.gather import all_gather, all_gather_pair
from kernel_routes.ops.linear import aux_gemv, packed_linear, plain_linear
from kernel_routes.ops.norm import rms_norm
from kernel_routes.ops.packing import pack, pack_fp13, repack, unpack
from kernel_routes.ops.paged_kv import DecodeAttention, PagedKVCache
from kernel_routes.ops.reduce_partials import join_partials
from kernel_routes.ops.routing import deterministic_routing

__all__ = [
    "DecodeAttention",
    "DeltaNetStates",
    "DeterministicFFN",
    "Fp13Weight",
    "OverflowPoolFullError",
    "PackedWeight",
    "PagedKVCache",
    "PatchOverflowError",
    "UnfitWeightError",
    "advance_delta_net",
    "all_gather",
    "all_gather_pair",
    "aux_gemv",
    "deterministic_all_reduce",
    "deterministic_experts",
    "deterministic_ffn",
    "deterministic_linear",
    "deterministic_reduce_scatter",
    "deterministic_routing",
    "fused_experts",
    "gated_residual_down",
    "gated_residual_mix",
    "gelu_tanh_and_mul",
    "join_partials",
    "pack",
    "pack_fp13",
    "packed_linear",
    "plain_linear",
    "repack",
    "rms_norm",
    "silu_and_mul",
    "topk",
    "unpack",
]
