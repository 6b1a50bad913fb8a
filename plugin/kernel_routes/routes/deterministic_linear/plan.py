"""deterministic-linear on a planned model."""

from collections.abc import Iterator

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.errors import RouteError
from kernel_routes.kernels.attention import prefill_attention
from kernel_routes.kernels.gdn import runtime as gdn
from kernel_routes.kernels.gemm import reduce_partials, runtime, summation
from kernel_routes.layers.attention import shape as shapes
from kernel_routes.layers.attention.plan import cache_specs, shapes_of
from kernel_routes.layers.linear.plan import find_layers
from kernel_routes.planning.model import Estimate, PlannedModel
from kernel_routes.routes.deterministic_linear.model import check_settings, moe_unsupported_reason


def estimate(route: str, model: PlannedModel) -> Estimate:
    check_settings(model.ranks, None, {})
    found = Estimate()
    for layer, unsupported_reason in find_layers(model):
        reason = unsupported_reason
        if not reason and not model.has_shared_experts_on_main_stream:
            reason = moe_unsupported_reason(layer.name)
        if reason:
            found.declined[layer.name] = reason
            continue
        try:
            summation.segments_of_shard(layer.shapes[0][1], layer.shards)
        except ValueError as error:
            raise RouteError(f"{layer.name}: {error} Use TP 1.") from None
        stored = model.stored.get(layer.name)
        found.served[layer.name] = stored.nbytes if stored else layer.nbytes
    return found


def _attention_specs(model: PlannedModel) -> Iterator[KernelSpec]:
    """For a plain cache, which the self-test reads even if the server's is packed."""
    assert model.gpu is not None
    # SGLang's own pool has pages of one token.
    own_pages = shapes_of(model, page_size=1) if model.engine == "sglang" else set()
    for shape in shapes_of(model) | own_pages:
        size = shape.head_size
        if not shapes.unsupported_reason(model.dtype, size, size, is_packed=False):
            yield prefill_attention.kernel_spec(model.gpu, size, model.dtype, softcap=False)
            yield from cache_specs(model, shape, packed=False)


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    yield from _attention_specs(model)
    if model.family.on_policy and model.family.on_policy.delta_net:
        yield from gdn.all_specs(model.dtype)
    kinds = {
        (layer.shapes[0], layer.shards, layer.name in model.stored): layer.name
        for layer in model.layers
        if layer.name in found.served
    }
    for (shape, shards, _), name in kinds.items():
        segments = summation.segments_of_shard(shape[1], shards)
        runtime.preload(model.stored.get(name) or model.plain(shape), segments, fp32=shards > 1)
        for parts in (1, shards):
            for fp16 in (False, model.dtype == torch.float16):
                yield reduce_partials.kernel_spec(parts, fp16=fp16)
