"""x @ weight.T + bias for small batches, from a packed or a plain weight, with the same bits."""

from collections.abc import Sequence

from torch import Tensor

from kernel_routes.formats.packed import PackedWeight
from kernel_routes.ops import library, linear_cuda, projection
from kernel_routes.ops.projection import Projection


def fill(x: Tensor, projections: Sequence[Projection], *, constant: bool = False) -> list[Tensor]:
    """Computes the planned outputs, and returns them."""
    for planned in projections:
        if not isinstance(planned.weight, Tensor):
            projection.check_buffer(planned.weight)
    if x.numel():
        x = x.reshape(-1, x.shape[-1])
        if x.is_cuda:
            dense = x if x.stride(1) == 1 else x.contiguous()
            linear_cuda.launch_all(dense, projections, constant=constant)
        else:
            for planned in projections:
                projection.fill_on_cpu(x, planned)
    return [planned.out for planned in projections]


def _plan_packed(
    x: Tensor, data: Tensor, rows: int, columns: int, original: Tensor | None, bias: Tensor | None
) -> Projection:
    return projection.plan(x, PackedWeight(data, (rows, columns), original, x.dtype), bias)


def _packed_linear(
    x: Tensor, data: Tensor, rows: int, columns: int, original: Tensor | None, bias: Tensor | None
) -> Tensor:
    return fill(x, [_plan_packed(x, data, rows, columns, original, bias)])[0]


def _plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return fill(x, [projection.plan(x, weight, bias)])[0]


_PACKED_OP = library.register("packed_linear", _packed_linear, lambda *a: _plan_packed(*a).out)
_PLAIN_OP = library.register("plain_linear", _plain_linear, lambda *a: projection.plan(*a).out)


def packed_linear(x: Tensor, packed: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Sums in FP32, adds the bias and rounds once. Any batch works; small ones are fast."""
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed must come from pack(), and is a {type(packed).__name__}.")
    projection.require_dtype_of(packed, x)
    out: Tensor = _PACKED_OP(x, packed.data, *packed.shape, packed.original, bias)
    return out


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The bits of `packed_linear(x, pack(weight), bias)`, from the weight as it is."""
    out: Tensor = _PLAIN_OP(x, weight, bias)
    return out
