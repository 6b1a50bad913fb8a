"""Causal attention of a few query tokens a sequence, on a packed or a plain paged KV cache.

A query's bits do not depend on the batch, the page size, the number of heads or the cache's format.
"""

import itertools
import math
from numbers import Integral

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats.kv_cache import KVCache
from kernel_routes.kernels.attention.paged_attention import NO_WINDOW, BatchLimits, DeviceSchedule
from kernel_routes.kernels.attention.paged_attention_cpu import CpuSchedule
from kernel_routes.ops import library
from kernel_routes.ops.kv_cache import check_heads, check_indices

MAX_ROWS = 1 << 30  # The kernels count a sequence's tokens times the group in 32 bits.
_SERIAL_NUMBERS = itertools.count()


def window_keys(window: int | None) -> int:
    """The most keys that a query sees."""
    if window is None:
        return NO_WINDOW
    if not isinstance(window, int | Integral):
        raise TypeError(f"A window must be an integer or None, not {window!r}.")
    if window < 1:
        raise ValueError(f"A window must hold at least 1 key, not {window}. None is no window.")
    return min(window, NO_WINDOW)


class AttentionSchedule:
    """Shares each batch out among a fixed grid of blocks, and owns the scratch for that.

    One serves all layers that have the heads of `cache` and the same window, on one stream. With a
    `window`, a query sees that many keys, its own included.
    """

    def __init__(
        self,
        cache: KVCache,
        *,
        query_heads: int,
        max_sequences: int,
        max_length: int,
        max_query_length: int = 1,
        window: int | None = None,
    ) -> None:
        kv_heads = cache.tensors[0].shape[1]
        if query_heads < 1 or query_heads % kv_heads:
            raise ValueError(f"{query_heads} query heads cannot share {kv_heads} KV heads equally.")
        if min(max_sequences, max_query_length) < 1:
            raise ValueError("max_sequences and max_query_length must be at least 1.")
        group = query_heads // kv_heads
        if not 1 <= max_length <= MAX_ROWS // group:
            raise ValueError(
                f"max_length must be from 1 to {MAX_ROWS // group:,}, not {max_length:,}."
            )
        self.device = cache.tensors[0].device
        self.limits = BatchLimits(
            kv_heads=kv_heads,
            group=group,
            head_size=cache.head_size,
            max_sequences=max_sequences,
            max_query_length=max_query_length,
            max_length=max_length,
            window=window_keys(window),
        )
        index = devices.index_of(cache.tensors[0])
        self.backend = (
            CpuSchedule(self.limits) if index is None else DeviceSchedule(index, cache, self.limits)
        )
        self.serial_number = next(_SERIAL_NUMBERS)  # It stands for the schedule in a plan's key.

    def update(self, query_starts: Tensor, lengths: Tensor) -> None:
        """Call it for each batch, once the block table is written. A graph may capture it.

        Sequence i has rows `query_starts[i]` to `query_starts[i + 1]` of q. They are the last of
        its `lengths[i]` cached tokens. A sequence beyond the limits is skipped: see `check`.
        """
        check_indices("query_starts", query_starts, torch.int32, self.device)
        check_indices("lengths", lengths, torch.int32, self.device)
        if len(query_starts) != len(lengths) + 1:
            raise ValueError(
                f"{len(lengths)} sequences need {len(lengths) + 1} query_starts, "
                f"not {len(query_starts)}."
            )
        if len(lengths) > self.limits.max_sequences:
            raise ValueError(
                f"The schedule is for {self.limits.max_sequences} sequences, not {len(lengths)}."
            )
        self.backend.update(query_starts, lengths)

    def check(self) -> None:
        """Raises if a sequence was skipped since the last check. It waits for the device."""
        rejected = int(self.backend.rejected_sequences)
        if rejected:
            self.backend.rejected_sequences.zero_()
            raise ValueError(
                f"{rejected} sequences were skipped. Each may have 0 to "
                f"{self.limits.max_query_length} query tokens, and 0 to "
                f"{self.limits.max_length} tokens in all."
            )


def _check_cache(cache: KVCache, block_table: Tensor, schedule: AttentionSchedule) -> None:
    limits = schedule.limits
    kv_heads = cache.tensors[0].shape[1]
    found = kv_heads, cache.head_size, cache.tensors[0].device
    if found != (limits.kv_heads, limits.head_size, schedule.device):
        raise ValueError(
            f"The schedule is for {limits.kv_heads} KV heads of {limits.head_size} on "
            f"{schedule.device}, but the cache has {kv_heads} of {cache.head_size} on {found[2]}."
        )
    if block_table.ndim != 2 or len(block_table) == 0:
        raise ValueError(f"block_table must be [sequences, pages], not {list(block_table.shape)}.")
    check_indices("A row of block_table", block_table[0], torch.int32, schedule.device)


def _check_sinks(sinks: Tensor, query_heads: int, device: torch.device) -> None:
    if sinks.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"sinks must be float32 or bfloat16, not {sinks.dtype}.")
    if sinks.shape != (query_heads,) or not sinks.is_contiguous() or sinks.device != device:
        raise ValueError(f"sinks must be a contiguous vector of {query_heads} on {device}.")


def check_scores(q: Tensor, scale: float, softcap: float, sinks: Tensor | None) -> None:
    if sinks is not None:
        _check_sinks(sinks, q.shape[1], q.device)
    if not (math.isfinite(scale) and math.isfinite(softcap) and softcap >= 0):
        raise ValueError(
            f"scale must be finite, and softcap finite and not negative: got {scale} and {softcap}."
        )


def _plan(
    out: Tensor,
    q: Tensor,
    cache: KVCache,
    block_table: Tensor,
    sinks: Tensor | None,
    schedule: AttentionSchedule,
    scale: float,
    softcap: float,
) -> library.Run:
    limits = schedule.limits
    query_heads = limits.kv_heads * limits.group
    shape = len(q), query_heads, limits.head_size
    check_heads("q", q, shape, schedule.device, cache.dtype)
    check_heads("out", out, shape, schedule.device, cache.dtype)
    if not out.is_contiguous():
        raise ValueError("out must be contiguous.")
    _check_cache(cache, block_table, schedule)
    check_scores(q, scale, softcap, sinks)
    if len(q) == 0:
        return lambda *_: None
    return schedule.backend.prepare(q, cache, block_table, sinks, scale, softcap)


def paged_attention(
    q: Tensor,
    cache: KVCache,
    block_table: Tensor,
    schedule: AttentionSchedule,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """q and the result are [tokens, query heads, head size], in the cache's type, with no gradient.

    Scores are multiplied by `scale`, which is 1 / sqrt(head size) by default, and then limited to
    softcap * tanh(score / softcap) unless `softcap` is zero. A sink is a score for each query head
    that takes its share of the softmax and has no value. A query that sees no key gives zeros, and
    a row that belongs to no sequence is not written. A page that is outside the cache, or past the
    last column of `block_table`, reads as zeros.
    """
    if scale is None:
        scale = cache.head_size**-0.5
    if out is None:
        out = q.new_empty(q.shape)
    arguments = out, q, cache, block_table, sinks, schedule, float(scale), float(softcap)
    owner = paged_attention, schedule.serial_number
    fill = library.find_plan(owner, (cache.tensors, *arguments), _plan, arguments, is_eager=False)
    assert fill is not None
    fill(out, q, cache, block_table, sinks)
    return out
