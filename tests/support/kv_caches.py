"""Paged KV caches with seeded contents, and attention on them in float64."""

import itertools
import os
import random
import weakref
from dataclasses import dataclass
from unittest import mock

import torch

from kernel_routes.formats import kv_pool
from kernel_routes.formats.kv_cache import PackedKVCache, PlainKVCache, slot_bytes
from kernel_routes.formats.kv_entries import NO_ENTRY, Field
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.ops.kv_cache import unpack_kv_cache, write_kv_cache
from kernel_routes.ops.paged_attention import AttentionSchedule, paged_attention
from support.tensors import gaussian

# The order in memory of [pages, heads, tokens].
LAYOUTS = {"page-major": (0, 1, 2), "token-major": (0, 2, 1), "head-major": (1, 0, 2)}


def _allocate(shape, layout, fill, dtype, device):
    order = *LAYOUTS[layout], 3
    memory = torch.full([shape[i] for i in order], fill, dtype=dtype, device=device)
    return memory.permute(order)  # Each of these orders is its own inverse.


def limit_host_memory(monkeypatch, bound):
    """The bound is a process's, so it must not count pools that earlier tests left as garbage."""
    monkeypatch.setattr(kv_pool, "_POOLS", weakref.WeakSet())
    monkeypatch.setenv("KERNEL_ROUTES_MAX_KV_HOST_MEMORY", bound)


def packed_cache(pages, heads, page_size, pool, layout="page-major", fill=0):
    shape = pages, heads, page_size, slot_bytes(pool.head_size)
    return PackedKVCache(_allocate(shape, layout, fill, torch.uint8, pool.state.device), pool)


def read_all(cache):
    """[slots, heads, 2 * head size]"""
    pages, heads, page_size, _ = cache.slots.shape
    shape = 2, pages * page_size, heads, cache.head_size
    both = cache.slots.new_full(shape, 7, dtype=torch.bfloat16)
    table = torch.arange(pages, device=both.device).int()[None]
    starts = table.new_tensor([0, pages * page_size])
    unpack_kv_cache(cache, table, starts[1:], starts, *both)
    return torch.cat(tuple(both), dim=2)


def write(cache, rows, slots, **options):
    slots = torch.as_tensor(slots, dtype=torch.int64, device=cache.tensors[0].device)
    write_kv_cache(cache, *rows.to(slots.device).chunk(2, dim=2), slots, **options)


def assert_entries_in_use(pool, count):
    """Every other entry is listed as free once, or is counted as waiting for that."""
    assert pool.current_stats().entries_in_use == count
    owners = torch.cat([part.owners.cpu() for part in pool.entries.parts])
    assert int(owners.count_nonzero()) == count
    cells = torch.cat([part.cells.cpu() for part in pool.entries.parts])
    cells = cells[: pool.entries.device_capacity + int(pool.state[Field.HOST_FREE])]
    listed = cells[cells != NO_ENTRY]
    assert not owners[listed].any()
    assert len(listed.unique()) == len(listed)
    assert len(listed) + int(pool.state[Field.HOST_RELEASED]) == pool.capacity - count


def any_bits(*shape, seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16)
    return bits.view(torch.bfloat16).to(device)


def with_escapes(*shape, seed, device="cpu"):
    """Gaussian rows. Most have an escape or two, and every 13th token overflows."""
    values = gaussian(*shape, seed=seed)
    values.view(-1)[::97] *= 2**-24
    values[::13, :, ::5] *= 2**-20
    return values.to(device)


@dataclass
class Sequence:
    q: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor

    @classmethod
    def random(cls, query_length, length, kv_heads, group, head_size, seed, device):
        q = gaussian(query_length, kv_heads * group, head_size, scale=2, seed=seed, device=device)
        keys = with_escapes(length, kv_heads, head_size, seed=seed + 1000, device=device)
        values = with_escapes(length, kv_heads, head_size, seed=seed + 2000, device=device)
        return cls(q, keys, values)

    def exact(self, window=None, softcap=0.0, sinks=None, scale=None):
        group = self.q.shape[1] // self.keys.shape[1]
        keys, values = (x.double().repeat_interleave(group, 1) for x in (self.keys, self.values))
        scores = torch.einsum("qhd,khd->hqk", self.q.double(), keys)
        scores *= scale or self.q.shape[2] ** -0.5
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        positions = torch.arange(len(keys), device=keys.device)
        distance = positions[len(keys) - len(self.q) :, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= (window or len(keys))), -torch.inf)
        if sinks is not None:
            scores = torch.cat(
                (scores, sinks.double()[:, None, None].expand(-1, len(self.q), 1)), 2
            )
        return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(keys)], values)


def random_sequences(shapes, kv_heads, group, head_size, device):
    """One for each pair of a query length and a length."""
    return [
        Sequence.random(*shape, kv_heads, group, head_size, seed, device)
        for seed, shape in enumerate(shapes)
    ]


class Batch:
    """Sequences on shuffled pages. Every slot that they do not fill decodes to NaNs."""

    def __init__(self, sequences, *, packed=True, page_size=16, layout="page-major"):
        self.q = torch.cat([each.q for each in sequences])
        device = self.q.device
        _, kv_heads, head_size = sequences[0].keys.shape
        self.query_lengths = [len(each.q) for each in sequences]
        starts = [0, *itertools.accumulate(self.query_lengths)]
        self.query_starts = torch.tensor(starts, dtype=torch.int32, device=device)
        lengths = [len(each.keys) for each in sequences]
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.max_length = max(*lengths, 1)

        columns = -(-self.max_length // page_size)
        pages = random.Random(0).sample(range(len(lengths) * columns), len(lengths) * columns)
        table = torch.tensor(pages, device=device).view(-1, columns)
        self.block_table = table.int()
        slots = (table[..., None] * page_size + torch.arange(page_size, device=device)).flatten(1)
        slots = torch.cat([row[:length] for row, length in zip(slots, lengths, strict=True)])
        keys = torch.cat([each.keys for each in sequences])
        values = torch.cat([each.values for each in sequences])
        if packed:
            # Some of the overflow is on the device, and the rest on the host.
            with mock.patch.dict(os.environ, KERNEL_ROUTES_MAX_KV_HOST_MEMORY="256MiB"):
                pool = OverflowPool(head_size, 8, device)
            pool.reserve(len(slots) * kv_heads)
            self.cache = packed_cache(len(pages), kv_heads, page_size, pool, layout, fill=255)
            self.cache.slots[..., -16:-14] = 120
            write_kv_cache(self.cache, keys, values, slots)
        else:
            shape = len(pages), kv_heads, page_size, 2 * head_size
            both = _allocate(shape, layout, torch.nan, keys.dtype, device)
            both[slots // page_size, :, slots % page_size] = torch.cat((keys, values), dim=2)
            self.cache = PlainKVCache(*both.chunk(2, dim=3))

    def schedule(self, **limits):
        usual = {
            "query_heads": self.q.shape[1],
            "max_sequences": len(self.lengths),
            "max_length": self.max_length,
            "max_query_length": max(self.query_lengths),
        }
        schedule = AttentionSchedule(self.cache, **usual | limits)
        schedule.update(self.query_starts, self.lengths)
        return schedule

    def attend(self, window=None, schedule=None, **options):
        schedule = schedule or self.schedule(window=window)
        out = torch.full_like(self.q, torch.nan)
        return paged_attention(self.q, self.cache, self.block_table, schedule, out=out, **options)
