"""SGLang's KV pool, in the packed format. Importing this imports SGLang."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from torch import Tensor

from kernel_routes.errors import RouteError
from kernel_routes.formats.kv_cache import KVCache, PackedKVCache, PlainKVCache, slot_bytes
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.ops.kv_cache import copy_kv_pages


class PackedTokenToKVPool(MHATokenToKVPool):  # type: ignore[misc]
    """Stands alone, or as a part of SGLang's pools for sliding windows and for hybrid models."""

    def __init__(self, *args: Any, overflow: Mapping[int, OverflowPool], **kwargs: Any) -> None:
        self._overflow = overflow  # By head size.
        super().__init__(*args, **kwargs)

    def _create_buffers(self) -> None:
        # A head's slots are adjacent, so a run of them is contiguous even if a page is one token.
        pages = self.size // self.page_size + 1  # The first is for padding.
        shape = self.layer_num, self.head_num, pages, self.page_size, slot_bytes(self.head_dim)
        with self.memory_saver_adapter.region(GPU_MEMORY_TYPE_KV_CACHE):
            self.slots = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        self.k_buffer = ()  # SGLang lists these as it starts.
        self.v_buffer = ()

    def _init_kv_copy_and_warmup(self) -> None:
        padding = self.slots.new_zeros(1, dtype=torch.int64)
        self.move_kv_cache(padding, padding)

    def layer_cache(self, index: int) -> PackedKVCache:
        return PackedKVCache(self.slots[index].transpose(0, 1), self._overflow[self.head_dim])

    def get_kv_size_bytes(self) -> tuple[int, int]:
        half = self.slots.nbytes // 2
        return half, half

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """For one launch, each token is a page here, and the heads are those of all layers."""
        if self.layer_num == 0:
            return
        by_token = self.slots.flatten(2, 3).flatten(0, 1).transpose(0, 1).unsqueeze(2)
        cache = PackedKVCache(by_token, self._overflow[self.head_dim])
        cache.pool.reserve(len(tgt_loc) * by_token.shape[1])
        copy_kv_pages(cache, src_loc.long(), tgt_loc.long())

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RouteError(
            "A part of SGLang uses the KV cache's buffers itself, and they are packed. "
            "Turn packed-kv off."
        )

    _get_key_buffer = _refuse
    _get_value_buffer = _refuse
    set_kv_buffer = _refuse
    set_kv_buffer_prefix_valid = _refuse
    get_contiguous_buf_infos = _refuse
    get_cpu_copy = _refuse
    load_cpu_copy = _refuse


def cache_of(runner: Any, layer_id: int) -> KVCache | None:
    """A layer's cache, in whichever part of the pool holds it, once there is a pool."""
    pool = getattr(runner, "token_to_kv_pool", None)
    if pool is None:
        return None
    found = pool.layer_router.layer(layer_id)
    if isinstance(found.view, PackedTokenToKVPool):
        return found.view.layer_cache(found.route.index)
    pages = (each.unflatten(0, (-1, pool.page_size)) for each in found.kv())
    return PlainKVCache(*(each.transpose(1, 2) for each in pages))
