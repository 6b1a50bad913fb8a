"""Decode attention on the packed KV cache, beside vLLM's FlashAttention 3 on a plain one.

    python benchmarks/kv_attention.py [--json results.json]

Run it on Hopper, in vLLM's environment. Pages are shuffled, and an ordinary
kernel runs between calls. Both sides have their schedule made ahead, as in an engine, and
FlashAttention has the best of three split counts.
"""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch

from kernel_routes import text
from kernel_routes.autotune import timer
from kernel_routes.formats.kv_cache import PackedKVCache, slot_bytes
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.ops.kv_cache import write_kv_cache
from kernel_routes.ops.paged_attention import AttentionSchedule, paged_attention
from kernel_routes.tiles import ceil_div

# The order in memory of a packed cache's [pages, heads, tokens].
LAYOUTS = {"page-major": (0, 1, 2), "token-major": (0, 2, 1), "head-major": (1, 0, 2)}
FLASH_SPLITS = (0, 1, 32)  # Its own choice, none, and the most that vLLM allows in a graph.
MAX_COPIES = 16
CHECKED_SEQUENCES = 4


@dataclass(frozen=True)
class Point:
    kv_heads: int
    group: int
    batch: int
    length: int
    head_size: int = 128
    query_tokens: int = 1
    is_mixed: bool = False  # Lengths are then spread evenly in their logarithm, from length / 64.
    page_size: int = 16
    layout: str = "page-major"

    def __str__(self) -> str:
        heads = f"{self.kv_heads} x {self.group} x {self.head_size}"
        lengths = f"{self.batch} x {'up to ' * self.is_mixed}{self.length}"
        parts = [heads, lengths]
        if self.query_tokens > 1:
            parts.append(f"{self.query_tokens} tokens")
        if self.page_size != Point.page_size:
            parts.append(f"{self.layout} pages of {self.page_size}")
        return ", ".join(parts)

    def lengths(self) -> list[int]:
        if not self.is_mixed:
            return [self.length] * self.batch
        draw = random.Random(0)
        return [round(self.length / 64 ** draw.random()) for _ in range(self.batch)]


LOADS = [(1, 1024), (1, 32768), (16, 1100), (16, 8192), (64, 1000), (64, 4096), (256, 200)]
FEWER_LOADS = [(1, 1024), (16, 1100), (64, 4096)]
POINTS = [
    *(Point(8, 4, *load) for load in (*LOADS, (256, 2048))),
    Point(4, 8, 64, 4096),
    Point(1, 8, 64, 4096),
    Point(8, 4, 16, 16384, is_mixed=True),
    Point(8, 4, 128, 8192, is_mixed=True),
    *(Point(8, 4, *load, query_tokens=4) for load in FEWER_LOADS),
    Point(4, 8, 64, 4096, query_tokens=4),
    *(Point(8, 4, *load, head_size=64) for load in FEWER_LOADS),
    *(Point(4, 4, *load, head_size=256) for load in FEWER_LOADS),
    *(Point(8, 4, 1, 32768, query_tokens=count) for count in (8, 16, 32)),
    Point(8, 4, 32, 4096, page_size=64),
    Point(8, 4, 32, 4096, page_size=1, layout="head-major"),
]


class Case:
    """Several copies of a batch in one cache, so that no call finds its pages in L2."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.lengths = point.lengths()
        self.cached_tokens = sum(self.lengths)
        self.packed_bytes = self.cached_tokens * point.kv_heads * slot_bytes(point.head_size)
        self.copies = min(timer.copies_past_l2(self.packed_bytes), MAX_COPIES)
        page_counts = torch.tensor([ceil_div(length, point.page_size) for length in self.lengths])
        pages = self.copies * int(page_counts.sum())
        is_used = torch.arange(int(page_counts.max())) < page_counts[:, None]
        self.tables = torch.zeros(self.copies, *is_used.shape, dtype=torch.int32)
        self.tables[:, is_used] = torch.randperm(pages, dtype=torch.int32).view(self.copies, -1)
        self.query_starts = torch.arange(point.batch + 1, dtype=torch.int32) * point.query_tokens
        self.device_lengths = torch.tensor(self.lengths, dtype=torch.int32)

        # Uneven channels and an outlier give the keys about as many escapes as real ones have.
        shape = pages, point.page_size, point.kv_heads, point.head_size
        scales = torch.randn(shape[2:]).mul(0.5).exp()
        scales[:, 5] = 20
        self.keys = torch.randn(shape, dtype=torch.bfloat16).mul_(scales)
        self.values = torch.randn(shape, dtype=torch.bfloat16)
        query_shape = point.batch * point.query_tokens, point.kv_heads * point.group, shape[3]
        self.q = torch.randn(query_shape).mul(0.3).bfloat16()

        slots_shape = pages, point.kv_heads, point.page_size, slot_bytes(point.head_size)
        pool = OverflowPool(point.head_size, 1 << 16, self.q.device)
        order = *LAYOUTS[point.layout], 3  # Each is its own inverse.
        slots = torch.zeros([slots_shape[i] for i in order], dtype=torch.uint8).permute(order)
        self.cache = PackedKVCache(slots, pool)
        slot_mapping = torch.arange(pages * point.page_size)
        write_kv_cache(self.cache, self.keys.flatten(0, 1), self.values.flatten(0, 1), slot_mapping)
        pool.check()

    def packed(self) -> timer.Call:
        schedule = AttentionSchedule(
            self.cache,
            query_heads=self.q.shape[1],
            max_sequences=self.point.batch,
            max_length=max(self.lengths),
            max_query_length=self.point.query_tokens,
        )
        schedule.update(self.query_starts, self.device_lengths)
        return lambda i: paged_attention(self.q, self.cache, self.tables[i], schedule)

    def flash(self, splits: int) -> timer.Call:
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        point, max_length = self.point, max(self.lengths)
        schedule = get_scheduler_metadata(
            point.batch,
            point.query_tokens,
            max_length,
            self.q.shape[1],
            point.kv_heads,
            point.head_size,
            self.device_lengths,
            cu_seqlens_q=self.query_starts,
            page_size=point.page_size,
            causal=True,
            num_splits=splits,
        )
        return lambda i: flash_attn_varlen_func(
            self.q,
            self.keys,
            self.values,
            point.query_tokens,
            self.query_starts,
            max_length,
            seqused_k=self.device_lengths,
            causal=True,
            block_table=self.tables[i],
            fa_version=3,
            num_splits=splits,
            scheduler_metadata=schedule,
        )

    def exact(self) -> torch.Tensor:
        """The first copy's first sequences, in float64."""
        point, outs = self.point, []
        queries = self.q.double().view(
            point.batch, point.query_tokens, point.kv_heads, point.group, -1
        )
        for i, length in enumerate(self.lengths[:CHECKED_SEQUENCES]):
            keys = self.keys[self.tables[0, i]].flatten(0, 1)[:length].double()
            values = self.values[self.tables[0, i]].flatten(0, 1)[:length].double()
            scores = torch.einsum("qhgd,khd->hgqk", queries[i], keys) * point.head_size**-0.5
            positions = torch.arange(length)
            scores.masked_fill_(positions > positions[-point.query_tokens :, None], -torch.inf)
            outs.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(3), values))
        return torch.cat(outs).flatten(1, 2)


def error(out: torch.Tensor, exact: torch.Tensor) -> float:
    return float((out[: len(exact)] - exact).norm() / exact.norm())


def measure(point: Point) -> dict[str, object]:
    case = Case(point)
    calls = {f"flash {splits}": case.flash(splits) for splits in FLASH_SPLITS}
    calls["packed"] = case.packed()
    _, microseconds = timer.time_all(calls, case.copies, least_calls=MAX_COPIES)
    packed = microseconds.pop("packed")
    best_flash = min(microseconds, key=microseconds.get)
    exact = case.exact()
    return {
        "KV heads x group x size, batch x length": str(point),
        "FlashAttention 3, µs": round(microseconds[best_flash], 1),
        "packed, µs": round(packed, 1),
        "speed-up": round(microseconds[best_flash] / packed, 2),
        "its TB/s": round(case.packed_bytes / packed / 1e6, 2),
        "FlashAttention 3's error": round(error(calls[best_flash](0), exact), 5),
        "packed error": round(error(calls["packed"](0), exact), 5),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="also write the results there")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("FlashAttention 3 needs a Hopper GPU")
    torch.manual_seed(0)
    with torch.device("cuda"):
        results = [measure(point) for point in POINTS]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(text.table([tuple(results[0]), *(tuple(result.values()) for result in results)]))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
