"""Prefill attention on the CPU, one sequence at a time."""

import itertools

from torch import Tensor

from kernel_routes.kernels.attention import attention_cpu
from kernel_routes.kernels.attention.prefill_attention import DenseBatch


def token_slices(starts: Tensor, tokens: int) -> list[slice]:
    """Each sequence's tokens. As in the kernels, starts outside the tensor are clamped."""
    pairs = itertools.pairwise(starts.clamp(0, tokens).tolist())
    return [slice(start, max(start, end)) for start, end in pairs]


def fill(out: Tensor, logsumexp: Tensor, batch: DenseBatch) -> None:
    query_slices = token_slices(batch.query_starts, len(batch.q))
    key_slices = token_slices(batch.key_starts, len(batch.k))
    first_positions = [0] * len(key_slices)
    if batch.first_positions is not None:
        first_positions = batch.first_positions.clamp(min=0).tolist()
    options = batch.scale, batch.window, batch.softcap, batch.sinks
    for queries, keys, position in zip(query_slices, key_slices, first_positions, strict=True):
        q, k, v = batch.q[queries], batch.k[keys], batch.v[keys]
        out[queries], logsumexp.T[queries] = attention_cpu.attend(q, k, v, *options, position)
