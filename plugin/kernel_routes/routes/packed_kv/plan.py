"""packed-kv on a planned model."""

from collections.abc import Iterator

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats import kv_reclaim
from kernel_routes.formats.kv_cache import slot_bytes
from kernel_routes.kernels.attention import heuristics, paged_attention
from kernel_routes.kernels.formats import kv_cache, kv_unpack, kv_write
from kernel_routes.layers.attention import shape
from kernel_routes.planning.caches import CacheKind, LayerCache
from kernel_routes.planning.model import Estimate, PlannedModel

_PAGE_SIZES = {"vllm": 16, "sglang": 1}


def _attention_layers(model: PlannedModel) -> list[LayerCache]:
    kinds = CacheKind.KEYS_AND_VALUES, CacheKind.LATENTS
    return [cache for cache in model.caches if cache.kind in kinds]


def _unsupported_reason(model: PlannedModel) -> str | None:
    dtype = torch.float8_e4m3fn if model.config.quantizes_kv_cache else model.dtype
    for cache in _attention_layers(model):
        is_mla = cache.kind is CacheKind.LATENTS
        sizes = cache.head_size, cache.value_head_size
        if reason := shape.unsupported_reason(dtype, *sizes, is_mla=is_mla):
            return reason
    return None


def estimate(route: str, model: PlannedModel) -> Estimate:
    found = Estimate()
    layers = _attention_layers(model)
    if reason := _unsupported_reason(model):
        found.declined = {cache.name: reason for cache in layers}
        return found
    for cache in layers:
        found.served[cache.name] = 0  # It reads no weight.
        found.cache_token_bytes[cache.name] = cache.kv_heads * slot_bytes(cache.head_size)
    return found


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    assert model.gpu is not None
    page_size = _PAGE_SIZES[model.engine]
    served = (cache for cache in model.caches if cache.name in found.served)
    for group, head_size in {(c.query_heads // c.kv_heads, c.head_size) for c in served}:
        yield kv_write.kernel_spec(head_size)
        yield kv_unpack.kernel_spec(head_size, packed=True)
        yield kv_cache.kernel_spec("kv_copy", head_size)
        yield kv_reclaim.kernel_spec(head_size)
        block = heuristics.choose_attention_block(model.gpu, head_size, group)
        yield paged_attention.schedule_spec(block.order)
        yield paged_attention.merge_spec(block.order, min(group, 8 * block.row_tiles))
        yield paged_attention.attention_spec(
            model.gpu, block, page_size, packed=True, contiguous=page_size > 1
        )
