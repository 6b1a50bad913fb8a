"""silu(gate) * up and its gradients. A value's bits never depend on its place in the tensor."""

from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.norm import gated_silu as kernel
from kernel_routes.ops import library

_GELU_LINEAR, _GELU_CUBIC = 1.59576912, 0.044715


def cpu_sigmoid(x: Tensor) -> Tensor:
    """In FP32. Torch's vector and scalar loops differ in the last bit, which float64 can spare."""
    return x.double().sigmoid().float()


def on_cpu(
    gate: Tensor, up: Tensor, gradient: Tensor | None, *, gelu_tanh: bool = False
) -> list[Tensor]:
    """csrc/common/activations.cuh's `gated_product`."""
    wide = gate.float()

    def sigmoid_input(cubic: float) -> Tensor:
        return _GELU_LINEAR * wide * (1 + cubic * wide * wide) if gelu_tanh else wide

    sigmoid = cpu_sigmoid(sigmoid_input(_GELU_CUBIC))
    activated = (wide * sigmoid).to(gate.dtype)
    if gradient is None:
        return [activated * up]
    slope = sigmoid * (1 + sigmoid_input(3 * _GELU_CUBIC) * (1 - sigmoid))
    return [activated * up, (gradient.float() * up * slope).to(gate.dtype), gradient * activated]


def _outputs(gate: Tensor, up: Tensor, gradient: Tensor | None) -> list[Tensor]:
    kinds = {(t.shape, t.dtype, t.device) for t in (gate, up, gradient) if t is not None}
    if len(kinds) > 1 or gate.dtype not in DTYPES:
        raise ValueError("The operands must share a shape, a device and a 16-bit type.")
    return [gate.new_empty(gate.shape) for _ in range(1 if gradient is None else 3)]


def _fill_on_cpu(outs: list[Tensor], gate: Tensor, up: Tensor, gradient: Tensor | None) -> None:
    for out, values in zip(outs, on_cpu(gate, up, gradient), strict=True):
        out.copy_(values)


def _prepare(outs: list[Tensor], gate: Tensor, up: Tensor, gradient: Tensor | None) -> library.Fill:
    if (device := devices.index_of(gate)) is None:
        return _fill_on_cpu
    fill = kernel.prepare(device, gate, backward=gradient is not None)
    input_count = 2 if gradient is None else 3
    return lambda outs, *inputs: fill(*outs, *inputs[:input_count])


plan = library.planner(_outputs, _prepare)
_OP = library.prepared_op("gated_silu", _outputs, _prepare)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    out: Tensor = _OP(gate, up, None)[0]
    return out


def gated_silu_backward(gate: Tensor, up: Tensor, gradient: Tensor) -> list[Tensor]:
    """The output again, which saves keeping it, and the gradients of `gate` and `up`."""
    outputs: list[Tensor] = _OP(gate, up, gradient)
    return outputs
