"""The weight formats, and the collectives in a group of one rank."""

import torch
import torch.distributed as dist
from torch import Tensor

from kernel_routes import ops


def packed(weight: Tensor) -> Tensor:
    return ops.unpack(ops.pack(weight))


def repacked(weight: Tensor) -> Tensor:
    """Over other values with as many escapes, so that there is room for these."""
    held = ops.pack(-weight)
    ops.repack(held, weight)
    return ops.unpack(held)


def fp13(weight: Tensor) -> Tensor:
    return ops.unpack(ops.pack_fp13(weight))


def join_partials(parts: Tensor, bias: Tensor) -> Tensor:
    return ops.join_partials(parts, bias.dtype, bias)


def _one_rank() -> None:
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(
            backend, store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1
        )


def all_reduce(partial: Tensor, bias: Tensor) -> Tensor:
    _one_rank()
    return ops.deterministic_all_reduce(partial, dtype=bias.dtype, bias=bias)


def reduce_scatter(partial: Tensor, bias: Tensor) -> Tensor:
    _one_rank()
    return ops.deterministic_reduce_scatter(partial, dtype=bias.dtype, bias=bias)


def all_gather(x: Tensor) -> Tensor:
    _one_rank()
    return ops.all_gather(x, None)


def all_gather_pair(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    _one_rank()
    return ops.all_gather_pair(a, b, None)
