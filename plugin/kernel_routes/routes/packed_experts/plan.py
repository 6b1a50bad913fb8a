"""packed-experts on a planned model."""

from collections.abc import Callable, Iterator

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.moe import runtime
from kernel_routes.kernels.moe.expert_operands import Activation, Experts
from kernel_routes.kernels.operands import Weight
from kernel_routes.planning.layers import Kind, Layer
from kernel_routes.planning.model import Estimate, PlannedModel
from kernel_routes.routes.packed_experts.model import (
    UNGATED,
    WEIGHTED_INPUT,
    first_reason,
    unsupported_reason_on,
)

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def layer_unsupported_reason(model: PlannedModel, layer: Layer) -> str | None:
    (_, up_rows, _), (_, _, inner) = layer.shapes
    return first_reason(
        {
            "it is quantized": layer.bits < 16,
            UNGATED: up_rows == inner,
            WEIGHTED_INPUT: model.family.weights_expert_input,
            f"its activation is {layer.activation}": layer.activation not in _ACTIVATIONS,
        }
    )


def estimate(route: str, model: PlannedModel) -> Estimate:
    found, arch = Estimate(), f"sm_{model.gpu.arch}" if model.gpu else "cpu"
    for layer in model.of_kind(Kind.EXPERTS):
        if reason := layer_unsupported_reason(model, layer) or unsupported_reason_on(
            arch, model.dtype, *layer.shapes[1]
        ):
            found.declined[layer.name] = reason
        else:
            found.served[layer.name] = sum(model.packed(shape).nbytes for shape in layer.shapes)
            found.extra_bytes += found.served[layer.name] - layer.nbytes
    model.packed_experts = found.served
    return found


def example_call(
    model: PlannedModel, layer: Layer, hold: Callable[[tuple[int, ...]], Weight]
) -> Experts:
    w13, w2 = map(hold, layer.shapes)
    x, activation = model.plain((1, w2.shape[1])), Activation(_ACTIVATIONS[layer.activation])
    ids = x.new_empty((1, layer.top_k), dtype=torch.int32)
    return Experts(x, w13, w2, ids.float(), ids, activation=activation)


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    served = (layer for layer in model.layers if layer.name in found.served)
    for layer in {(each.shapes, each.top_k, each.activation): each for each in served}.values():
        runtime.preload(example_call(model, layer, model.packed))
        yield from model.packing_kernels()
