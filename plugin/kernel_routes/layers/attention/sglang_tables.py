"""Block tables, from SGLang's table of each request's slots.

They are copies, since the scheduler may rewrite its table while a step is still running.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_routes.tiles import ceil_div

_KERNEL_BLOCK_TOKENS = 4096  # SGLang's kernel takes the page sizes that divide this.


class BlockTables(NamedTuple):
    full: Tensor
    window: Tensor | None  # If the layers with a sliding window have a pool of their own.


class TableBuilder:
    def __init__(self, runner: Any) -> None:
        from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

        self._slots: Tensor = runner.req_to_token_pool.req_to_token
        self._page_size: int = runner.page_size
        self._columns = ceil_div(self._slots.shape[1], self._page_size)
        self._pool = runner.token_to_kv_pool
        self._has_window_pool = self._pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)

    def window_slots(self, slots: Tensor) -> Tensor | None:
        """Where the sliding windows' pool, if there is one, keeps these tokens."""
        return self._pool.full_to_swa_index_mapping[slots] if self._has_window_pool else None

    def up_to(self, requests: Tensor, max_length: int) -> BlockTables:
        width = 1 << max_length.bit_length()  # Each new width needs a new launch plan.
        first_slots = self._slots[requests, : width : self._page_size]
        window_slots = self.window_slots(first_slots)
        window = None if window_slots is None else window_slots.int() // self._page_size
        return BlockTables(first_slots // self._page_size, window)

    def for_lengths(self, requests: Tensor, lengths: Tensor) -> BlockTables:
        """The host need not know the lengths, so a graph may capture this."""
        if not lengths.is_cuda or _KERNEL_BLOCK_TOKENS % self._page_size:
            return self.up_to(requests, self._slots.shape[1])
        from sglang.kernels.ops.attention.trtllm_mha_page_table import build_trtllm_mha_page_table

        full = self._slots.new_empty((len(requests), self._columns))
        window = None
        mapping = None
        if self._has_window_pool:
            window = torch.empty_like(full)
            mapping = self._pool.full_to_swa_index_mapping
        build_trtllm_mha_page_table(
            self._slots, requests, lengths, full, self._page_size, window, mapping
        )
        return BlockTables(full, window)
