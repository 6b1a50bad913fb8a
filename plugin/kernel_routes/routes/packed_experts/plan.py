"""packed-experts on a planned model."""

from collections.abc import Iterator

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels import expert_dispatch
from kernel_routes.kernels.expert_operands import Activation, Experts
from kernel_routes.planning.layers import Kind
from kernel_routes.planning.model import Forecast, PlannedModel
from kernel_routes.routes.packed_experts.model import first_reason, obstacle_on

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def forecast(route: str, model: PlannedModel) -> Forecast:
    found, arch = Forecast(), f"sm_{model.gpu.arch}" if model.gpu else "cpu"
    for layer in model.of_kind(Kind.EXPERTS):
        reasons: dict[str, object] = {
            "it is quantized": layer.bits < 16,
            f"its activation is {layer.activation}": layer.activation not in _ACTIVATIONS,
        }
        if reason := first_reason(reasons) or obstacle_on(arch, model.dtype, *layer.shapes[1]):
            found.declined[layer.name] = reason
        else:
            found.served[layer.name] = sum(model.packed(shape).nbytes for shape in layer.shapes)
            found.extra_bytes += found.served[layer.name] - layer.nbytes
    return found


def preload(model: PlannedModel, found: Forecast) -> Iterator[KernelSpec]:
    served = (layer for layer in model.layers if layer.name in found.served)
    for shapes, top_k, name in {(each.shapes, each.top_k, each.activation) for each in served}:
        w13, w2 = map(model.packed, shapes)
        x, activation = model.plain((1, w2.shape[1])), Activation(_ACTIVATIONS[name])
        ids = x.new_empty((1, top_k), dtype=torch.int32)
        expert_dispatch.preload(Experts(x, w13, w2, ids.float(), ids, activation=activation))
        yield from model.packing_kernels()
