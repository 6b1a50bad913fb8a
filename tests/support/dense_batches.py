"""Sequences laid end to end for prefill attention."""

import itertools

import torch

from kernel_routes.ops.prefill_attention import prefill_attention
from support.kv_caches import Sequence


def starts_of(tensors):
    starts = [0, *itertools.accumulate(map(len, tensors))]
    return torch.tensor(starts, dtype=torch.int32, device=tensors[0].device)


def prefill(sequences, **options):
    """Keys and values are views of one tensor, as a fused projection leaves them."""
    queries = [each.q for each in sequences]
    keys = [each.keys for each in sequences]
    both = torch.cat([torch.cat((each.keys, each.values), dim=1) for each in sequences])
    k, v = both.chunk(2, dim=1)
    return prefill_attention(
        torch.cat(queries), k, v, starts_of(queries), starts_of(keys), **options
    )


def cut(whole, start, end, first_key=0):
    """Queries `start` to `end` of a sequence that has a query for every key."""
    return Sequence(whole.q[start:end], whole.keys[first_key:end], whole.values[first_key:end])


def converted(sequence, convert):
    return Sequence(convert(sequence.q), convert(sequence.keys), convert(sequence.values))
