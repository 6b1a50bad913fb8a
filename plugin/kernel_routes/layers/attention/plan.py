"""The plugin's attention on a planned model: its layers' shapes, and the kernels that they load."""

from collections.abc import Iterator

import torch

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.attention import heuristics, paged_attention
from kernel_routes.kernels.formats import kv_unpack, kv_write
from kernel_routes.layers.attention import paged
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.planning.caches import CacheKind
from kernel_routes.planning.model import PlannedModel

_PAGE_SIZES = {"vllm": 64, "sglang": 16}  # vLLM's default, and what packed-kv gives SGLang.


def shapes_of(model: PlannedModel, page_size: int | None = None) -> set[AttentionShape]:
    page_size = page_size or _PAGE_SIZES[model.engine]
    return {
        AttentionShape(each.query_heads, each.kv_heads, each.head_size, page_size, each.window)
        for each in model.caches
        if each.kind is CacheKind.KEYS_AND_VALUES
    }


def cache_specs(
    model: PlannedModel, shape: AttentionShape, *, packed: bool
) -> Iterator[KernelSpec]:
    """Those that write the cache, unpack it and decode on it."""
    assert model.gpu is not None
    fp16 = model.dtype == torch.float16
    yield kv_write.kernel_spec(shape.head_size, packed=packed)
    yield kv_unpack.kernel_spec(shape.head_size, packed=packed)
    for query_length in paged.query_classes(shape):
        rows = query_length * shape.query_heads // shape.kv_heads
        block = heuristics.choose_attention_block(model.gpu, shape.head_size, rows, packed=packed)
        yield paged_attention.schedule_spec(block.order)
        yield paged_attention.merge_spec(block.order, min(rows, 8 * block.row_tiles), fp16=fp16)
        yield paged_attention.attention_spec(
            model.gpu, block, shape.page_size, packed=packed, fp16=fp16
        )
