"""vLLM's attention backend interface, on paged.py. Importing this imports vLLM."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention import backend as interface
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayout

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.errors import RouteError
from kernel_routes.formats.kv_cache import (
    KVCache,
    PackedKVCache,
    PlainKVCache,
    slot_bytes,
)
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.layers.attention.batch import Batch
from kernel_routes.layers.attention.paged import PagedAttention, PagedLayer, Planner, Step
from kernel_routes.layers.attention.prefill import DenseKernel, Piece, Softmax, in_decode_order
from kernel_routes.layers.attention.vllm_layers import flash_attention_version, shape_of

_CACHE_ATTRIBUTE = "_kernel_routes_cache"
_TILE_TOKENS = 16


def dense_kernel(loaded: LoadedModel, head_size: int, *, has_sinks: bool) -> DenseKernel:
    if loaded.is_invariant or loaded.device.type == "cpu":
        return in_decode_order
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    version = flash_attention_version(head_size, has_sinks=has_sinks)

    def attend(
        q: Tensor, keys: Tensor, values: Tensor, out: Tensor, piece: Piece, softmax: Softmax
    ) -> None:
        flash_attn_varlen_func(
            q,
            keys,
            values,
            out=out,
            cu_seqlens_q=piece.query_starts,
            cu_seqlens_k=piece.key_starts,
            max_seqlen_q=piece.max_query_length,
            max_seqlen_k=piece.max_key_count,
            softmax_scale=softmax.scale,
            causal=True,
            window_size=None if softmax.window is None else [softmax.window - 1, 0],
            softcap=softmax.softcap,
            s_aux=softmax.sinks,
            fa_version=version,
        )

    return attend


def cache_of(pools: Mapping[int, OverflowPool], module: Any) -> KVCache | None:
    """The result lives on vLLM's tensor, so that it keeps no cache alive that vLLM has dropped."""
    tensor: Tensor = module.kv_cache
    cache: KVCache | None = getattr(tensor, _CACHE_ATTRIBUTE, None)
    if cache is None and tensor.numel():
        if module.attn_backend is PackedBackend:
            cache = PackedKVCache(tensor.detach(), pools[module.head_size])
        else:
            cache = PlainKVCache(*tensor.detach().chunk(2, dim=3))
        setattr(tensor, _CACHE_ATTRIBUTE, cache)
    return cache


def _batch_of(common: Any) -> Batch:
    return Batch(
        common.query_start_loc[: common.num_reqs + 1],
        common.seq_lens[: common.num_reqs],
        common.block_table_tensor,
        common.max_query_len,
    )


@dataclass
class Metadata:
    """A group of layers can mix windows, or a draft with its target, and so have many planners."""

    common: Any
    steps: dict[Planner, Step]

    def step_of(self, layer: PagedLayer) -> Step:
        return self.steps[layer.planner]


@dataclass
class DecodeMetadata(Metadata):
    """Planned within each pass, so that a graph holds the plan and a replay costs the host none."""

    first_layers: dict[Planner, PagedLayer] = field(default_factory=dict)

    def step_of(self, layer: PagedLayer) -> Step:
        planner = layer.planner
        if self.first_layers.setdefault(planner, layer) is layer:
            self.steps[planner] = planner.plan(_batch_of(self.common))
        return self.steps[planner]


class MetadataBuilder(interface.AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = interface.AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        modules = vllm_config.compilation_config.static_forward_context
        layers = [modules[name].impl.paged for name in layer_names]
        self._planners = list(dict.fromkeys(layer.planner for layer in layers))

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        common = common_attn_metadata
        if common.causal is not True:
            raise RouteError("The plugin's attention is causal, and this batch is not.")
        if self._planners[0].is_decode(common.max_query_len):
            return DecodeMetadata(common, {})
        batch = replace(
            _batch_of(common),
            host_query_starts=common.query_start_loc_cpu.tolist(),
            host_lengths=common.seq_lens_cpu_upper_bound[: common.num_reqs].tolist(),
        )
        return Metadata(common, {planner: planner.plan(batch) for planner in self._planners})

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """The draft's next pass plans itself, from the lengths that vLLM has changed in place."""


class PagedAttentionImpl(interface.AttentionImpl):  # type: ignore[misc]
    """Takes the place of the one that vLLM has built for a layer."""

    paged: PagedLayer  # Set by `attach`, once vLLM has chosen the page size.

    def __init__(self, module: Any) -> None:
        stock = module.impl
        self.num_heads = module.num_heads
        self.num_kv_heads = module.num_kv_heads
        self.head_size = module.head_size
        self.kv_cache_dtype = module.kv_cache_dtype
        self.scale = stock.scale
        self.logits_soft_cap = stock.logits_soft_cap
        # FlashInfer's `sinks` is an FP32 copy, which a weight update would leave behind.
        self.sinks = getattr(stock, "_sinks_source", stock.sinks)
        self.owns_cache = module.kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
        positions: Tensor | None = None,  # From a block that leaves its RoPE to the write.
    ) -> Tensor:
        paged = self.paged
        if attn_metadata is None:  # The memory profile, which has no cache.
            paged.attention.was_profiled = True
            return output.zero_()
        cache = paged.find_cache()
        assert cache is not None
        step = attn_metadata.step_of(paged)
        if not self.owns_cache:
            paged.attend(cache, step, query, None, None, output)
            return output
        slot_mapping = attn_metadata.common.slot_mapping
        tokens = slot_mapping.shape[0]
        if tokens != key.shape[0]:  # Piecewise graphs pad the batch, but not its metadata.
            key = key[:tokens]
            value = value[:tokens]
        if positions is None:
            paged.write(cache, key, value, slot_mapping)
        else:
            paged.rotate_and_write(cache, query, key, value, slot_mapping, positions)
        paged.attend(cache, step, query, key, value, output)
        return output


class PlainBackend(interface.AttentionBackend):  # type: ignore[misc]
    """It is never selected by name: `take_over` gives it to layers that vLLM has built."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttentionImpl]:
        return PagedAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [interface.MultipleOf(_TILE_TOKENS)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """All of them, but first those in which a head's tokens are adjacent."""
        return tuple(sorted(KVCacheLayout, key=lambda layout: not layout.name.endswith("NC")))

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        """In that mode, `dense_kernel` gives prefill the bits of decode."""
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class PackedBackend(PlainBackend):
    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return replace(spec, dtype=torch.uint8, state_content_bytes=slot_bytes(spec.head_size))


def take_over(modules: Iterable[Any], *, is_packed: bool) -> None:
    """Call it after the weights are loaded, and before vLLM asks the layers for their pages."""
    for module in modules:
        module.impl = PagedAttentionImpl(module)
        module.attn_backend = PackedBackend if is_packed else PlainBackend
        module.backend = AttentionBackendEnum.CUSTOM


def attach(config: Any, modules: Mapping[str, Any], loaded: LoadedModel) -> PagedAttention:
    """Allocates what the layers that were taken over need, before vLLM sizes the cache."""
    attention = PagedAttention(
        loaded.device,
        config.scheduler_config.max_num_seqs,
        config.model_config.max_model_len,
        is_packed=all(module.attn_backend is PackedBackend for module in modules.values()),
        dtype=config.model_config.dtype,
    )
    for name, module in modules.items():
        impl = module.impl
        softmax = Softmax(
            impl.scale, module.sliding_window, impl.logits_soft_cap or 0.0, impl.sinks
        )
        impl.paged = attention.add_layer(
            name,
            shape_of(config, module),
            softmax,
            dense_kernel(loaded, module.head_size, has_sinks=impl.sinks is not None),
            partial(cache_of, attention.pools, module),
            is_draft=module.is_draft_layer,
        )
    attention.preallocate_overflow(config.scheduler_config.max_num_batched_tokens)
    loaded.attention = attention
    return attention
