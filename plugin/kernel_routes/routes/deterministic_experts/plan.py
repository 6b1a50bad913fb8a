"""deterministic-experts on a planned model."""

from collections.abc import Iterator

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels import logits
from kernel_routes.kernels.moe import experts_route, experts_route_sigmoid, runtime
from kernel_routes.layers.moe.plan import example_call, layer_unsupported_reason
from kernel_routes.models.common.spec import ExpertBlock
from kernel_routes.planning.layers import Kind
from kernel_routes.planning.model import Estimate, PlannedModel
from kernel_routes.routes.deterministic_experts.model import (
    kernel_unsupported_reason,
    tp_caveat,
)
from kernel_routes.tiles import SEGMENTS


def estimate(route: str, model: PlannedModel) -> Estimate:
    found = Estimate()
    for layer in model.of_kind(Kind.EXPERTS):
        reason = layer_unsupported_reason(model, layer)
        reason = reason or kernel_unsupported_reason(None, model.dtype, *layer.shapes[1])
        if reason:
            found.declined[layer.name] = reason
        else:
            found.served[layer.name] = model.packed_experts.get(layer.name, layer.nbytes)
    if any(layer.shards > 1 and layer.name in found.served for layer in model.layers):
        found.notes.append(f"{route}: the experts {tp_caveat(model.expert_parallel_flag)}.")
    if found.served and model.family.shared_expert_blocks:
        model.has_shared_experts_on_main_stream = True
    return found


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    kinds = {
        (layer.shapes, layer.top_k, layer.activation, layer.name in model.packed_experts): layer
        for layer in model.layers
        if layer.name in found.served
    }
    decoder = model.family.on_policy
    is_glm = decoder is not None and decoder.experts is ExpertBlock.GLM4
    router = experts_route_sigmoid if is_glm else experts_route
    for (*_, is_packed), layer in kinds.items():
        call = example_call(model, layer, model.packed if is_packed else model.plain)
        runtime.preload(call._replace(segments=SEGMENTS))
        yield from (router.kernel_spec(dtype, layer.all_experts) for dtype in logits.DTYPES)
