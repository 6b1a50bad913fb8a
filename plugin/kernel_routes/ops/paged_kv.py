"""The packed KV cache for users' own code: its layers and pool as one object, and its attention.

These classes add to kv_cache.py and paged_attention.py what an engine's backend does for itself.
They reserve overflow entries, take any layout, and check indices unless a graph is being captured.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from kernel_routes.formats.kv_cache import PackedKVCache, slot_bytes
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.ops import kv_cache, library
from kernel_routes.ops.paged_attention import AttentionSchedule, paged_attention
from kernel_routes.tiles import ceil_div

P = ParamSpec("P")
T = TypeVar("T")
_MOST_DEVICE_ENTRIES = 1 << 16
_MOST_RESERVED_ENTRIES = 1 << 17
_INDEX_TYPES = (torch.int32, torch.int64)


def _eager_inference(method: Callable[P, T]) -> Callable[P, T]:
    """A slot's address owns its pool entry, so no tracer may clone the cache or reorder writes."""
    name = method.__qualname__

    @functools.wraps(method)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if library.is_traced():
            raise RuntimeError(f"{name} cannot be traced. Call it outside the traced function.")
        tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise RuntimeError(f"{name} has no gradient. Call it under torch.no_grad().")
        return method(*args, **kwargs)

    breaks_the_graph: Callable[P, T] = _disable_dynamo(checked)
    return breaks_the_graph


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}.")


def _indices(name: str, x: Tensor, dimensions: int, device: torch.device) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in _INDEX_TYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a tensor of int32 or int64, not {found}.")
    if x.ndim != dimensions or x.device != device:
        raise ValueError(
            f"{name} must have {dimensions} dimensions and be on {device}, "
            f"but it is {list(x.shape)} on {x.device}."
        )
    return x.long().contiguous()


def _require_within(name: str, x: Tensor, most: int) -> None:
    outside = x[(x < 0) | (x > most)]
    if len(outside):
        raise ValueError(f"{name} must be from 0 to {most}, not {int(outside[0])}.")


def _require_distinct(name: str, x: Tensor) -> None:
    if len(x.unique()) != len(x):
        raise ValueError(f"{name} must all differ.")


def _aligned(x: Tensor) -> Tensor:
    """The kernels move rows 16 bytes at a time."""
    offsets = x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1])
    if x.stride()[-1:] == (1,) and not any(offset % 16 for offset in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)


class PagedKVCache:
    """A BF16 KV cache that keeps every bit in about 78% of the bytes. It starts as zeros.

    The head size is 64, 128 or 256. A token's slot is page * page_size + its place in the page.
    """

    def __init__(
        self,
        pages: int,
        kv_heads: int,
        head_size: int,
        *,
        page_size: int = 16,
        layers: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        _require_positive(pages=pages, kv_heads=kv_heads, page_size=page_size, layers=layers)
        shape = layers, pages, kv_heads, page_size, slot_bytes(head_size)
        self._slots = torch.zeros(shape, dtype=torch.uint8, device=device)
        self.device = self._slots.device
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"A cache must be on the CPU or a CUDA GPU, not on {self.device}.")
        self.pages = pages
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.page_size = page_size
        entries = min(layers * pages * kv_heads * page_size // 64 + 1, _MOST_DEVICE_ENTRIES)
        self._pool = OverflowPool(head_size, entries, self.device)
        self._layers = [PackedKVCache(slots, self._pool) for slots in self._slots]

    def __getstate__(self) -> None:
        raise TypeError("A PagedKVCache cannot be copied or saved. Read it, and write another.")

    @property
    def nbytes(self) -> int:
        """Without the overflow pool."""
        return self._slots.nbytes

    @_eager_inference
    def write(self, keys: Tensor, values: Tensor, slots: Tensor, layer: int = 0) -> None:
        """Keys and values are [tokens, KV heads, head size]. A negative slot is padding."""
        cache = self._layer(layer)
        slots = _indices("slots", slots, 1, self.device)
        keys, values = _aligned(keys), _aligned(values)
        if _is_capturing(self.device):
            kv_cache.write_kv_cache(cache, keys, values, slots)
            return
        used = slots[slots >= 0]
        _require_within("A slot", used, self.pages * self.page_size - 1)
        _require_distinct("The slots", used)
        kv_cache.check_write(cache, keys, values, slots)
        # In pieces, since a reservation pins memory for the case that every slot overflows.
        piece = ceil_div(_MOST_RESERVED_ENTRIES, self.kv_heads)
        for start in range(0, len(slots), piece):
            tokens = slice(start, start + piece)
            self._pool.reserve(len(slots[tokens]) * self.kv_heads)
            kv_cache.write_kv_cache(cache, keys[tokens], values[tokens], slots[tokens])
        self.check()

    @_eager_inference
    def read(self, pages: Tensor, length: int, layer: int = 0) -> tuple[Tensor, Tensor]:
        """The first `length` keys and values on those pages, as they were written."""
        cache = self._layer(layer)
        pages = _indices("pages", pages, 1, self.device)
        if not 0 <= length <= len(pages) * self.page_size:
            raise ValueError(f"{len(pages)} pages of {self.page_size} lack {length} tokens.")
        pages = pages[: ceil_div(length, self.page_size)]
        if not _is_capturing(self.device):
            _require_within("A page", pages, self.pages - 1)
        shape = 2, length, self.kv_heads, self.head_size
        keys, values = pages.new_empty(shape, dtype=torch.bfloat16)
        if length:
            key_starts = length * torch.arange(2, dtype=torch.int32, device=self.device)
            table = pages.int()[None]
            kv_cache.unpack_kv_cache(cache, table, key_starts[1:], key_starts, keys, values)
        return keys, values

    @_eager_inference
    def copy_pages(self, sources: Tensor, destinations: Tensor) -> None:
        """In every layer. No destination may be a source, or be named twice."""
        sources = _indices("sources", sources, 1, self.device)
        destinations = _indices("destinations", destinations, 1, self.device)
        is_eager = not _is_capturing(self.device)
        if is_eager:
            pages = torch.cat((sources.unique(), destinations))
            _require_within("A page", pages, self.pages - 1)
            _require_distinct("The destinations and the sources", pages)
        for cache in self._layers:
            if is_eager:
                self._pool.reserve(len(destinations) * self.page_size * self.kv_heads)
            kv_cache.copy_kv_pages(cache, sources, destinations)
        if is_eager:
            self.check()

    @_eager_inference
    def reserve(self, tokens: int) -> None:
        """Call it before replaying a graph that writes or copies so many tokens in each layer."""
        if tokens < 0:
            raise ValueError(f"tokens cannot be negative, as {tokens} is.")
        self._pool.reserve(tokens * self.kv_heads * len(self._layers))

    @_eager_inference
    def check(self) -> None:
        """Raises if a token found no overflow entry since the last check. It reads as NaN."""
        self._pool.check()

    def _layer(self, layer: int) -> PackedKVCache:
        if not 0 <= layer < len(self._layers):
            raise ValueError(f"layer must be from 0 to {len(self._layers) - 1}, not {layer}.")
        return self._layers[layer]


class DecodeAttention:
    """Causal attention of a few query tokens a sequence, on one stream. Plan each step first.

    With a `window`, a query sees that many keys, its own included.
    """

    def __init__(
        self,
        cache: PagedKVCache,
        query_heads: int,
        *,
        max_sequences: int,
        max_length: int,
        max_query_length: int = 1,
        window: int | None = None,
    ) -> None:
        self._cache = cache
        self._schedule = AttentionSchedule(
            cache._layer(0),
            query_heads=query_heads,
            max_sequences=max_sequences,
            max_length=max_length,
            max_query_length=max_query_length,
            window=window,
        )
        # A graph that holds only the layers then follows a plan that is made outside it.
        shape = max_sequences, ceil_div(max_length, cache.page_size)
        self._block_table = torch.zeros(shape, dtype=torch.int32, device=cache.device)
        self._is_planned = False
        self._query_tokens: int | None = None  # Unknown if a graph has captured the plan.

    def __getstate__(self) -> None:
        raise TypeError("A DecodeAttention cannot be copied or saved. Make another.")

    @_eager_inference
    def plan(
        self, block_table: Tensor, lengths: Tensor, query_starts: Tensor | None = None
    ) -> None:
        """Sequence i has `lengths[i]` tokens, on the pages of `block_table[i]`.

        The last of them are its queries: rows `query_starts[i]` to `query_starts[i + 1]` of q, or
        by default row i.
        """
        device = self._cache.device
        self._is_planned = False
        block_table = _indices("block_table", block_table, 2, device)
        lengths = _indices("lengths", lengths, 1, device)
        if query_starts is None:
            query_starts = torch.arange(len(lengths) + 1, device=device)
        query_starts = _indices("query_starts", query_starts, 1, device)
        most, columns = self._block_table.shape
        if not len(block_table) == len(lengths) == len(query_starts) - 1 <= most:
            raise ValueError(
                f"Each of up to {most} sequences needs a row of block_table, a length and a query "
                f"start, and query_starts ends with the total. They have {len(block_table)}, "
                f"{len(lengths)} and {len(query_starts)}."
            )
        block_table = block_table[:, :columns]
        self._query_tokens = None
        if not _is_capturing(device):
            self._check_batch(block_table, lengths, query_starts)
            self._query_tokens = int(query_starts[-1])
        self._block_table[: len(block_table), : block_table.shape[1]] = block_table
        self._schedule.update(query_starts.int(), lengths.int())
        self._is_planned = True

    @_eager_inference
    def __call__(
        self,
        q: Tensor,
        layer: int = 0,
        *,
        scale: float | None = None,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """q and the result are BF16 [tokens, query heads, head size].

        `scale` is 1 / sqrt(head size) by default. A `softcap` limits scores by tanh. A sink is a
        score for each query head that takes its share of the softmax and has no value.
        """
        if not self._is_planned:
            raise RuntimeError("Call `plan` with this step's batch first.")
        if self._query_tokens is not None and q.shape[:1] != (self._query_tokens,):
            raise ValueError(
                f"The plan has {self._query_tokens} query tokens, but q is {list(q.shape)}."
            )
        return paged_attention(
            _aligned(q),
            self._cache._layer(layer),
            self._block_table,
            self._schedule,
            scale=scale,
            softcap=softcap,
            sinks=None if sinks is None else sinks.contiguous(),
        )

    @_eager_inference
    def check(self) -> None:
        """Raises if a captured plan met a sequence beyond the limits, whose rows it left unset."""
        self._schedule.check()

    def _check_batch(self, block_table: Tensor, lengths: Tensor, query_starts: Tensor) -> None:
        limits, page_size = self._schedule.limits, self._cache.page_size
        _require_within("A length", lengths, limits.max_length)
        _require_within("For this block_table, a length", lengths, block_table.shape[1] * page_size)
        if query_starts[0] != 0:
            raise ValueError(f"query_starts must begin with 0, not {int(query_starts[0])}.")
        _require_within("A sequence's query tokens", query_starts.diff(), limits.max_query_length)
        page_starts = page_size * torch.arange(block_table.shape[1], device=lengths.device)
        used_pages = block_table[page_starts < lengths[:, None]]
        _require_within("A page", used_pages, self._cache.pages - 1)
