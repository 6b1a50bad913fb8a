"""x @ weight.T + bias from a packed weight, at any batch size."""

import weakref

import torch
from torch import Tensor
from torch.nn import Parameter

from kernel_routes import envs
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.ops import library, packed_gpu, projection
from kernel_routes.ops.projection import PreparedLaunch, Projection
from kernel_routes.tiles import SEGMENTS

_Launches = dict[tuple[object, ...], PreparedLaunch | None]
_prepared: "weakref.WeakKeyDictionary[PackedWeight, _Launches]" = weakref.WeakKeyDictionary()


def _plan(
    x: Tensor,
    data: Tensor,
    rows: int,
    columns: int,
    original: Tensor | None,
    bias: Tensor | None,
    segments: int | None = None,
    fp32: bool = False,
) -> Projection:
    if fp32 and segments is None:
        raise ValueError("An FP32 result needs the number of segments.")
    weight = PackedWeight(data, (rows, columns), original, x.dtype)
    return projection.plan(x, weight, bias, fp32=fp32)


def _packed_linear(
    x: Tensor,
    data: Tensor,
    rows: int,
    columns: int,
    original: Tensor | None,
    bias: Tensor | None,
    segments: int | None = None,
    fp32: bool = False,
) -> Tensor:
    planned = _plan(x, data, rows, columns, original, bias, segments, fp32)
    assert isinstance(planned.weight, PackedWeight)
    projection.check_buffer(planned.weight)
    if x.numel() and x.is_cuda:
        packed_gpu.fill(x.reshape(-1, columns), planned, segments)
    elif x.numel():
        projection.fill_on_cpu(x.reshape(-1, columns), planned, segments or SEGMENTS)
    return planned.out


_OP = library.register("packed_linear", _packed_linear, lambda *a: _plan(*a).out)


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether its address is all there is to it."""
    return (
        type(tensor) in (Tensor, Parameter)
        and tensor.is_contiguous()
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _by_prepared_launch(
    x: Tensor, packed: PackedWeight, bias: Tensor | None, segments: int | None, fp32: bool
) -> Tensor | None:
    """Going through the op costs the host more than most products cost the GPU.

    Engines run the LM head, and often prefill, outside CUDA graphs. None leaves a call to the op.
    """
    if not _is_ordinary(x) or x.ndim != 2 or x.data_ptr() % 16 or x.numel() == 0:
        return None
    (tokens, columns), rows = x.shape, packed.shape[0]
    if bias is not None:
        if not _is_ordinary(bias):
            return None
        projection.check_operand("bias", bias, (rows,), x)
    operands = packed_gpu.batch_class(tokens), columns, x.stride(), x.get_device()
    original = None if packed.original is None else packed.original.data_ptr()
    key = *operands, packed.data.data_ptr(), original, segments, fp32, envs.TILE.text()
    launches = _prepared.get(packed) or _prepared.setdefault(packed, {})
    if key not in launches:
        planned = _plan(x, packed.data, *packed.shape, packed.original, bias, segments, fp32)
        projection.check_buffer(packed)
        launches[key] = packed_gpu.prepare(x, planned, segments)
    launch = launches[key]
    if launch is None:
        return None
    out = x.new_empty((tokens, rows), dtype=torch.float32 if fp32 else x.dtype)
    launch(x, bias, out)
    return out


def product(
    x: Tensor, packed: PackedWeight, bias: Tensor | None, segments: int | None, fp32: bool = False
) -> Tensor:
    """With `segments`, in the one order of summation. With None, large batches take the fastest."""
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed must come from pack(), and is a {type(packed).__name__}.")
    projection.require_dtype_of(packed, x)
    if x.is_cuda and not library.is_traced():
        found = _by_prepared_launch(x, packed, bias, segments, fp32)
        if found is not None:
            return found
    out: Tensor = _OP(x, packed.data, *packed.shape, packed.original, bias, segments, fp32)
    return out


def packed_linear(x: Tensor, packed: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Sums in FP32, adds the bias and rounds once.

    Up to 32 tokens, the bits are those of `deterministic_linear`, which takes packed weights too.
    """
    return product(x, packed, bias, None)
