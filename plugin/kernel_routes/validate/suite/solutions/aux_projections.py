"""DeepSeek V4's three auxiliary projections."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernel_routes import ops
from kernel_routes.formats.stored import StoredWeight

Outputs = tuple[Tensor, ...]


def _one_launch(x: Tensor, weights: Sequence[Tensor | StoredWeight]) -> Outputs:
    return ops.aux_gemv(x, weights, (torch.float32, torch.float32, x.dtype))


def exact(x: Tensor, compressor: Tensor, indexer: Tensor, heads: Tensor) -> Outputs:
    return _one_launch(x, (compressor, indexer, heads))


def packed(x: Tensor, compressor: Tensor, indexer: Tensor, heads: Tensor) -> Callable[..., Outputs]:
    held = [ops.pack(weight) for weight in (compressor, indexer, heads)]
    return lambda x, *_: _one_launch(x, held)


def fp13(x: Tensor, compressor: Tensor, indexer: Tensor, heads: Tensor) -> Callable[..., Outputs]:
    held = [ops.pack_fp13(weight) for weight in (compressor, indexer, heads)]
    return lambda x, *_: _one_launch(x, held)


@functools.cache
def _side_streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream() for _ in range(2)]


def cublas_streams(x: Tensor, compressor: Tensor, indexer: Tensor, heads: Tensor) -> Outputs:
    """A stream each, as both engines run them."""
    main, (first, second) = torch.cuda.current_stream(), _side_streams()
    first.wait_stream(main)
    second.wait_stream(main)
    of_compressor = torch.mm(x, compressor.T, out_dtype=torch.float32)
    with torch.cuda.stream(first):
        of_indexer = torch.mm(x, indexer.T, out_dtype=torch.float32)
    with torch.cuda.stream(second):
        of_heads = torch.mm(x, heads.T)
    main.wait_stream(first)
    main.wait_stream(second)
    return of_compressor, of_indexer, of_heads
