"""packed-experts on a planned model."""

from collections.abc import Iterator

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.moe import runtime
from kernel_routes.layers.moe.plan import example_call, layer_unsupported_reason
from kernel_routes.planning.layers import Kind
from kernel_routes.planning.model import Estimate, PlannedModel
from kernel_routes.routes.packed_experts.model import unsupported_reason_on


def estimate(route: str, model: PlannedModel) -> Estimate:
    found = Estimate()
    arch = f"sm_{model.gpu.arch}" if model.gpu else "cpu"
    for layer in model.of_kind(Kind.EXPERTS):
        reason = layer_unsupported_reason(model, layer)
        reason = reason or unsupported_reason_on(arch, model.dtype, *layer.shapes[1])
        if reason:
            found.declined[layer.name] = reason
        else:
            found.served[layer.name] = sum(model.packed(shape).nbytes for shape in layer.shapes)
            found.extra_bytes += found.served[layer.name] - layer.nbytes
    model.packed_experts = found.served
    return found


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    served = (layer for layer in model.layers if layer.name in found.served)
    one_of_each_kind = {(layer.shapes, layer.top_k, layer.activation): layer for layer in served}
    for layer in one_of_each_kind.values():
        runtime.preload(example_call(model, layer, model.packed))
        yield from model.packing_kernels()
