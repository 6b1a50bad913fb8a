"""Paged attention on the CPU: each sequence's keys and values are gathered for `attention_cpu`."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernel_routes.formats.kv_cache import KVCache, PackedKVCache
from kernel_routes.kernels.attention import attention_cpu
from kernel_routes.kernels.attention.paged_attention import BatchLimits
from kernel_routes.kernels.formats import kv_cache_cpu


def _gather(cache: KVCache, pages: Tensor, begin: int, end: int) -> tuple[Tensor, Tensor]:
    """Keys and values, as [tokens, KV heads, head size]. Pages outside the cache are zeros."""
    page_count, heads, page_size, _ = cache.tensors[0].shape
    if isinstance(cache, PackedKVCache):
        keys, values = pages.new_empty(
            (2, end - begin, heads, cache.head_size), dtype=torch.bfloat16
        )
        kv_cache_cpu.unpack(cache, pages, begin, keys, values)
        return keys, values
    positions = torch.arange(begin, end, device=pages.device)
    numbers = pages[positions // page_size]
    exists = (numbers >= 0) & (numbers < page_count)
    keys, values = (x[numbers * exists, :, positions % page_size] for x in cache.tensors)
    keys[~exists] = 0
    values[~exists] = 0
    return keys, values


class CpuSchedule:
    """A batch's sequences, with the interface of the GPU's schedule."""

    nbytes = 0

    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
        self._sequences: list[tuple[int, range, int]] = []  # Its number, its queries, its length.
        self.rejected_sequences = torch.zeros((), dtype=torch.int32, device="cpu")

    def update(self, query_starts: Tensor, lengths: Tensor) -> None:
        starts = query_starts.tolist()
        self._sequences.clear()
        for sequence, length in enumerate(lengths.tolist()):
            start, end = starts[sequence : sequence + 2]
            has_valid_queries = start >= 0 and 0 <= end - start <= self._limits.max_query_length
            if has_valid_queries and 0 <= length <= self._limits.max_length:
                self._sequences.append((sequence, range(start, end), length))
            else:
                self.rejected_sequences += 1

    def prepare(
        self,
        q: Tensor,
        cache: KVCache,
        block_table: Tensor,
        sinks: Tensor | None,
        scale: float,
        softcap: float,
    ) -> Callable[..., None]:
        limits, sequences = self._limits, self._sequences

        def fill(
            out: Tensor, q: Tensor, cache: KVCache, block_table: Tensor, sinks: Tensor | None
        ) -> None:
            for sequence, tokens, length in sequences:
                out[tokens.start : tokens.stop] = 0
                if sequence >= len(block_table):
                    continue
                first_key = max(length - len(tokens) + 1 - limits.window, 0)
                keys, values = _gather(cache, block_table[sequence], first_key, length)
                queries = q[tokens.start : tokens.stop]
                end = max(len(keys) - (len(tokens) - len(queries)), 0)  # q may be cut short.
                options = scale, limits.window, softcap, sinks, first_key
                result, _ = attention_cpu.attend(queries, keys[:end], values[:end], *options)
                out[tokens.start : tokens.stop] = result

        return fill
