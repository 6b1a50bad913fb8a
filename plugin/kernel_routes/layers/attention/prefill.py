"""Attention of long queries. A dense kernel reads their keys, which are unpacked into scratch.

The scratch is bounded, so a batch is cut into pieces of whole sequences. A sequence that does not
fit alone is taken a few heads at a time. No softmax is ever split, so there is nothing to merge.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.formats.kv_cache import KVCache, PackedKVCache, PlainKVCache
from kernel_routes.layers.attention.batch import Batch
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.ops.kv_cache import unpack_kv_cache
from kernel_routes.ops.prefill_attention import prefill_attention

_USUAL_SCRATCH_VALUES = 1 << 25  # For keys and for values: 32,768 tokens of 8 heads of 128.


class Softmax(NamedTuple):
    scale: float
    window: int | None  # The keys that a query sees, its own included.
    softcap: float  # Zero for none.
    sinks: Tensor | None  # A score for each query head.


@dataclass(frozen=True)
class Piece:
    """Consecutive sequences of a batch. Its starts count from its own first query and key."""

    tokens: slice  # Of the batch.
    query_starts: Tensor
    key_starts: Tensor
    max_query_length: int
    max_key_count: int  # This and the next may be upper bounds.
    key_count: int
    lengths: Tensor  # With the tokens that a window has left behind.
    block_table: Tensor
    has_prefix: bool  # Otherwise all its keys are this step's.
    first_positions: Tensor | None = None  # Of each sequence's keys, if a window can drop some.


# Causal attention of q on keys and values, into `out`. Queries are the last of their sequence.
DenseKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Piece, Softmax], None]


def scratch_values(shape: AttentionShape, max_sequences: int, max_length: int) -> int:
    """What the keys need of the scratch. The values need as much again."""
    one_head = max_length * shape.head_size
    whole_batch = max_sequences * shape.kv_heads * one_head
    return max(one_head, min(whole_batch, _USUAL_SCRATCH_VALUES))


def _make_piece(batch: Batch, first: int, key_counts: Sequence[int], window: int | None) -> Piece:
    end = first + len(key_counts)
    starts = batch.host_query_starts[first : end + 1]
    query_starts = batch.query_starts[first : end + 1]
    if starts[0]:
        query_starts = query_starts - starts[0]
    lengths = batch.lengths[first:end]
    has_prefix = sum(batch.host_lengths[first:end]) > starts[-1] - starts[0]
    key_starts = query_starts
    first_positions = None
    if has_prefix:  # From the device's lengths, since the host may have only upper bounds.
        counts = lengths
        if window is not None:
            counts = lengths.minimum(query_starts.diff() + (window - 1))
            first_positions = lengths - counts
        key_starts = torch.zeros_like(query_starts)
        torch.cumsum(counts, 0, out=key_starts[1:])
    return Piece(
        tokens=slice(starts[0], starts[-1]),
        query_starts=query_starts,
        key_starts=key_starts,
        max_query_length=max(map(batch.query_length, range(first, end))),
        max_key_count=max(key_counts),
        key_count=sum(key_counts),
        lengths=lengths,
        block_table=batch.block_table[first:end],
        has_prefix=has_prefix,
        first_positions=first_positions,
    )


def cut_into_pieces(
    batch: Batch, sequences: range, shape: AttentionShape, scratch: Tensor
) -> Iterator[Piece]:
    room = scratch.shape[1] // (shape.kv_heads * shape.head_size)
    first = sequences.start
    key_counts: list[int] = []
    taken = 0
    for sequence in sequences:
        # An upper bound can pass the longest context, of which the scratch holds one head.
        count = min(batch.host_lengths[sequence], scratch.shape[1] // shape.head_size)
        if shape.window is not None:
            count = min(count, batch.query_length(sequence) + shape.window - 1)
        if key_counts and taken + count > room:
            yield _make_piece(batch, first, key_counts, shape.window)
            first = sequence
            key_counts = []
            taken = 0
        key_counts.append(count)
        taken += count
    if key_counts:
        yield _make_piece(batch, first, key_counts, shape.window)


def _some_heads(cache: KVCache, heads: slice) -> KVCache:
    if isinstance(cache, PackedKVCache):
        return replace(cache, slots=cache.slots[:, heads])
    return PlainKVCache(cache.keys[:, heads], cache.values[:, heads])


def attend_from_cache(
    kernel: DenseKernel,
    q: Tensor,
    cache: KVCache,
    out: Tensor,
    piece: Piece,
    softmax: Softmax,
    scratch: Tensor,
) -> None:
    """q and out hold the piece's tokens."""
    kv_heads = cache.tensors[0].shape[1]
    head_size = cache.head_size
    fitting_heads = scratch.shape[1] // (piece.key_count * head_size)
    if fitting_heads >= kv_heads:
        shape = piece.key_count, kv_heads, head_size
        strides = kv_heads * head_size, head_size, 1
        keys = scratch.as_strided(shape, strides)
        values = scratch.as_strided(shape, strides, scratch.shape[1])
        unpack_kv_cache(cache, piece.block_table, piece.lengths, piece.key_starts, keys, values)
        kernel(q, keys, values, out, piece, softmax)
        return

    group = q.shape[1] // kv_heads
    for first in range(0, kv_heads, fitting_heads):
        part = _some_heads(cache, slice(first, first + fitting_heads))
        heads = slice(first * group, (first + fitting_heads) * group)
        sinks = None if softmax.sinks is None else softmax.sinks[heads]
        part_softmax = softmax._replace(sinks=sinks)
        attend_from_cache(kernel, q[:, heads], part, out[:, heads], piece, part_softmax, scratch)


def in_decode_order(
    q: Tensor, keys: Tensor, values: Tensor, out: Tensor, piece: Piece, softmax: Softmax
) -> None:
    """The dense kernel that has the decode kernel's bits."""
    prefill_attention(
        q,
        keys,
        values,
        piece.query_starts,
        piece.key_starts,
        first_positions=piece.first_positions,
        scale=softmax.scale,
        window=softmax.window,
        softcap=softmax.softcap,
        sinks=softmax.sinks,
        out=out,
    )
