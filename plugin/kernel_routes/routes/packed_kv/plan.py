"""packed-kv on a planned model."""

from collections.abc import Iterator

import torch

from kernel_routes import models
from kernel_routes.cuda import dry_run
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats import kv_reclaim
from kernel_routes.formats.kv_cache import PlainKVCache, slot_bytes
from kernel_routes.formats.kv_entries import entry_bytes
from kernel_routes.kernels.attention import rope_kv_write
from kernel_routes.kernels.formats import kv_cache
from kernel_routes.layers.attention import paged, prefill
from kernel_routes.layers.attention import shape as shapes
from kernel_routes.layers.attention.plan import cache_specs, shapes_of
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.models.common import kv_cache as model_types
from kernel_routes.planning.caches import CacheKind, LayerCache
from kernel_routes.planning.layers import Kind
from kernel_routes.planning.model import Estimate, PlannedModel

# The engines' defaults, or about those on a large GPU.
_MAX_SEQUENCES = 1024
_USUAL_MAX_LENGTH = 32768
_VLLM_ARCHS_WITH_SINKS = range(90, 110)  # Those of FlashAttention 3 and 4.
_TYPES_WITH_IMAGE_BLOCKS = ("gemma3", "paligemma", "shieldgemma2")


def _attention_layers(model: PlannedModel) -> list[LayerCache]:
    kinds = CacheKind.KEYS_AND_VALUES, CacheKind.LATENTS
    return [cache for cache in model.caches if cache.kind in kinds]


def _unsupported_reason(model: PlannedModel) -> str | None:
    dtype = torch.float8_e4m3fn if model.config.quantizes_kv_cache else model.dtype
    is_vllm = model.engine == "vllm"
    lacks_sinks = is_vllm and model.gpu and model.gpu.arch not in _VLLM_ARCHS_WITH_SINKS
    for cache in _attention_layers(model):
        is_mla = cache.kind is CacheKind.LATENTS
        sizes = cache.head_size, cache.value_head_size
        if reason := shapes.unsupported_reason(dtype, *sizes, is_mla=is_mla):
            return reason
        if cache.has_sinks and lacks_sinks:
            return "vLLM's FlashAttention, which runs prefill, cannot serve it on this GPU"
    if is_vllm and model.config.values["model_type"] in _TYPES_WITH_IMAGE_BLOCKS:
        return "the server uses attention in both directions within an image"
    return model_types.unsupported_reason(model.text_config.model_type)


def _schedule_bytes(model: PlannedModel, shape: AttentionShape, max_length: int) -> int:
    if model.gpu is None:
        return 0
    page = model.plain((1, shape.kv_heads, shape.page_size, shape.head_size))
    with dry_run.on(model.gpu):
        schedules = paged.schedules_for(shape, PlainKVCache(page, page), _MAX_SEQUENCES, max_length)
    return sum(schedule.backend.nbytes for schedule in schedules)


def _overhead_bytes(model: PlannedModel) -> int:
    """The schedules, the scratch that prefill unpacks into, and the pool's part on the device."""
    max_length = vars(model.text_config).get("max_position_embeddings") or _USUAL_MAX_LENGTH
    found = shapes_of(model)
    schedules = sum(_schedule_bytes(model, shape, max_length) for shape in found)
    values = max(prefill.scratch_values(shape, _MAX_SEQUENCES, max_length) for shape in found)
    head_sizes = {shape.head_size for shape in found}
    pools = paged.POOL_ENTRIES_ON_DEVICE * sum(map(entry_bytes, head_sizes))
    return schedules + 2 * values * model.dtype.itemsize + pools


def _fuses_rope(model: PlannedModel) -> bool:
    """A listed block's file is named after its model type."""
    files = {name.partition(".")[0] for name in models.fusable_attention()}
    return model.text_config.model_type in files


def _head_norms(model: PlannedModel) -> set[str]:
    norms = (layer.name for layer in model.of_kind(Kind.NORM))
    return {name for name in norms if name.endswith((".q_norm", ".k_norm"))}


def estimate(route: str, model: PlannedModel) -> Estimate:
    found = Estimate()
    layers = _attention_layers(model)
    if reason := _unsupported_reason(model):
        found.declined = {cache.name: reason for cache in layers}
    elif layers:
        for cache in layers:
            found.served[cache.name] = 0  # It reads no weight.
            found.cache_token_bytes[cache.name] = cache.kv_heads * slot_bytes(cache.head_size)
        found.cache_overhead_bytes = _overhead_bytes(model)
        if _fuses_rope(model):
            model.fused_norms = _head_norms(model)
    return found


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    assert model.gpu is not None
    for shape in shapes_of(model) if found.served else ():
        head_size = shape.head_size
        yield from cache_specs(model, shape, packed=True)
        if _fuses_rope(model):
            norms = bool(_head_norms(model))
            fp32_table = model.engine == "sglang"
            yield rope_kv_write.kernel_spec(head_size, norms=norms, fp32_table=fp32_table)
        yield kv_cache.kernel_spec("kv_copy", head_size)
        yield kv_reclaim.kernel_spec(head_size)
