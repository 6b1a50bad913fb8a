"""x @ weight.T + bias on the decode kernel, whatever the batch."""

from collections.abc import Sequence

from torch import Tensor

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


def _plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return fill(x, [projection.plan(x, weight, bias)])[0]


_PLAIN_OP = library.register("plain_linear", _plain_linear, lambda *a: projection.plan(*a).out)


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In decode, the bits of `packed_linear(x, pack(weight), bias)`, from the weight as it is."""
    out: Tensor = _PLAIN_OP(x, weight, bias)
    return out
