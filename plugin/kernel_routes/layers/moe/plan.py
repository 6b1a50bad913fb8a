"""Layers of experts in a planned model, for `explain` and `compile`."""

from collections.abc import Callable

import torch

from kernel_routes.kernels.moe.expert_operands import Activation, Experts
from kernel_routes.kernels.operands import Weight
from kernel_routes.layers.moe import reasons
from kernel_routes.planning.layers import Layer
from kernel_routes.planning.model import PlannedModel

# Transformers' name -> the op's.
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def layer_unsupported_reason(model: PlannedModel, layer: Layer) -> str | None:
    w13_shape, w2_shape = layer.shapes
    return reasons.first(
        {
            "it is quantized": layer.bits < 16,
            reasons.UNGATED: w13_shape[1] == w2_shape[2],
            reasons.WEIGHTED_INPUT: model.family.weights_expert_input,
            f"its activation is {layer.activation}": layer.activation not in _ACTIVATIONS,
        }
    )


def example_call(
    model: PlannedModel, layer: Layer, make_weight: Callable[[tuple[int, ...]], Weight]
) -> Experts:
    """A call of one token, on meta tensors."""
    w13, w2 = (make_weight(shape) for shape in layer.shapes)
    x = model.plain((1, w2.shape[1]))
    ids = x.new_empty((1, layer.top_k), dtype=torch.int32)
    activation = Activation(_ACTIVATIONS[layer.activation])
    return Experts(x, w13, w2, ids.float(), ids, activation=activation)
