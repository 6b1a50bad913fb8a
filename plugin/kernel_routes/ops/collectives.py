"""Sums of FP32 partial sums across ranks, which continue the kernels' tree and round once.

A library's all-reduce picks its order by size and topology, so here ranks only exchange bytes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from kernel_routes.comm.transport import Transport
from kernel_routes.ops import gradients, reduce_partials

# Up to here one collective beats two, though it moves more bytes.
MOST_GATHERED_BYTES = 1 << 20


def reduce_scatter(
    partial: Tensor, transport: Transport, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """This rank's share of the first dimension."""
    parts = partial.unflatten(0, (transport.size, len(partial) // transport.size))
    return reduce_partials.join_partials(transport.exchange(parts), dtype, bias)


def all_reduce(
    partial: Tensor, transport: Transport, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    if partial.nbytes * transport.size <= MOST_GATHERED_BYTES or not transport.can_exchange():
        return reduce_partials.join_partials(transport.gather(partial), dtype, bias)
    rows = partial.reshape(-1, partial.shape[-1])
    padding = -len(rows) % transport.size
    padded = torch.nn.functional.pad(rows, (0, 0, 0, padding)) if padding else rows
    shares = transport.gather(reduce_scatter(padded, transport, dtype, bias))
    return shares.flatten(0, 1)[: len(rows)].view(partial.shape)


class _SumAcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        partial: Tensor,
        bias: Tensor | None,
        transport: Transport,
        dtype: torch.dtype,
        scatters: bool,
    ) -> Tensor:
        ctx.transport = transport
        ctx.scatters = scatters
        ctx.bias_dtype = None if bias is None else bias.dtype
        finish = reduce_scatter if scatters else all_reduce
        # Detached, so that the result is no view and can be changed in place.
        return finish(partial, transport, dtype, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.scatters:
            gradient = ctx.transport.gather(gradient).flatten(0, 1)
        of_bias = None
        if ctx.needs_input_grad[1]:
            of_bias = gradients.bias_gradient(gradient.to(ctx.bias_dtype))
        return gradient.float(), of_bias, None, None, None


def _sum(
    partial: Tensor,
    group: ProcessGroup | None,
    dtype: torch.dtype,
    bias: Tensor | None,
    *,
    scatters: bool,
) -> Tensor:
    transport = Transport(group)
    reduce_partials.check(partial, transport.size, bias, dtype)
    if scatters and (partial.ndim < 2 or len(partial) % transport.size):
        raise ValueError(
            f"Rows of {list(partial.shape)} cannot be shared equally by {transport.size} ranks."
        )
    out: Tensor = _SumAcrossRanks.apply(partial, bias, transport, dtype, scatters)
    return out


def deterministic_all_reduce(
    partial: Tensor,
    group: ProcessGroup | None = None,
    *,
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """The bits of the unsharded GEMM, where rank i holds the FP32 result of shard i of K.

    As in tensor parallelism, every rank must get the same gradient for the result.
    """
    return _sum(partial, group, dtype, bias, scatters=False)


def deterministic_reduce_scatter(
    partial: Tensor,
    group: ProcessGroup | None = None,
    *,
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """This rank's equal share of the first dimension of `deterministic_all_reduce`."""
    return _sum(partial, group, dtype, bias, scatters=True)
