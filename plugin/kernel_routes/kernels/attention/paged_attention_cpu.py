"""Paged attention on the CPU: each sequence's keys and values are gathered for `attention_cpu`."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernel_routes.formats.kv_cache import KVCache
from kernel_routes.kernels.attention import attention_cpu
from kernel_routes.kernels.attention.paged_attention import BatchLimits
from kernel_routes.kernels.formats.kv_unpack import read_tokens
from kernel_routes.tiles import ceil_div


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
                missing = ceil_div(length, cache.tensors[0].shape[2]) - block_table.shape[1]
                pages = torch.nn.functional.pad(block_table[sequence], (0, missing), value=-1)
                keys, values = read_tokens(cache, pages, first_key, length)
                queries = q[tokens.start : tokens.stop]
                end = max(len(keys) - (len(tokens) - len(queries)), 0)  # q may be cut short.
                options = scale, limits.window, softcap, sinks, first_key
                result, _ = attention_cpu.attend(queries, keys[:end], values[:end], *options)
                out[tokens.start : tokens.stop] = result

        return fill
