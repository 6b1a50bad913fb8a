"""What the q and k norms, RoPE and the cache write cost a Qwen3-8B layer, fused and apart.

    python benchmarks/kv_write.py

The first table has whole decode layers with packed weights, each request at 1,024 tokens. The
second has the launches alone. All times are microseconds under CUDA graphs.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kernel_routes import ops, text
from kernel_routes.autotune import scratch, timer
from kernel_routes.formats.kv_cache import PackedKVCache, slot_bytes
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.ops.kv_cache import write_kv_cache
from kernel_routes.ops.paged_attention import AttentionSchedule, paged_attention
from kernel_routes.ops.rope import rope
from kernel_routes.ops.rope_kv_write import HeadNorms, Rotary, rope_and_write_kv_cache
from kernel_routes.tiles import ceil_div

DEVICE = torch.device("cuda")
HIDDEN, INTERMEDIATE, HEAD_SIZE = 4096, 12288, 128
HEADS = 32, 8, 8  # Of q, k and v.
PAGE_SIZE, CONTEXT, EPS = 16, 1024, 1e-6
COPIES = 2  # Each layer's weights push the other's out of L2.

values = partial(scratch.values, DEVICE, torch.bfloat16)


class Writer:
    """Ways from a QKV GEMM's result to a written cache. Each returns the queries."""

    def __init__(self, slots: Tensor, cache_tokens: int) -> None:
        shape = ceil_div(cache_tokens, PAGE_SIZE), HEADS[1], PAGE_SIZE, slot_bytes(HEAD_SIZE)
        pool = OverflowPool(HEAD_SIZE, 1 << 16, DEVICE)
        self.cache = PackedKVCache(torch.zeros(shape, dtype=torch.uint8, device=DEVICE), pool)
        self.slots = slots
        self.positions = slots % CONTEXT
        angles = 4 * values(CONTEXT, HEAD_SIZE // 2)
        self.table = torch.cat((angles.cos(), angles.sin()), dim=1)
        self.weight = torch.ones_like(self.table[0])

    def write_alone(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        write_kv_cache(self.cache, k, v, self.slots)
        return q

    def fused(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rotary = Rotary(self.table, norms=HeadNorms(self.weight, self.weight, EPS))
        rope_and_write_kv_cache(self.cache, q, k, v, self.slots, self.positions, rotary)
        return q

    def four_dependent_launches(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q_rows, k_rows = (ops.rms_norm(x, self.weight, EPS).flatten(1) for x in (q, k))
        q_rows, k_rows = rope(q_rows, k_rows, self.positions, self.table)
        return self.write_alone(q_rows.view(q.shape), k_rows.view(k.shape), v)

    def after_two_ordinary_kernels(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Two products stand in for the engine's kernels, which do more."""
        return self.write_alone(q * self.weight, k * self.weight, v)


Way = Callable[[Writer, Tensor, Tensor, Tensor], Tensor]


def time_layers(requests: int, weights: list[list[ops.PackedWeight]]) -> dict[str, float]:
    starts = torch.arange(requests + 1, dtype=torch.int32, device=DEVICE)
    writer = Writer(starts[1:].long() * CONTEXT - 1, requests * CONTEXT)
    pages = torch.arange(len(writer.cache.slots), dtype=torch.int32, device=DEVICE)
    schedule = AttentionSchedule(
        writer.cache, query_heads=HEADS[0], max_sequences=requests, max_length=CONTEXT
    )
    schedule.update(starts, torch.full_like(starts[1:], CONTEXT))
    hidden, norm = values(requests, HIDDEN), values(HIDDEN)

    def layer(way: Way, copy: int) -> Tensor:
        qkv_proj, o_proj, gate_up_proj, down_proj = weights[copy]
        x, residual = ops.rms_norm(hidden, norm, EPS, hidden)
        qkv = ops.packed_linear(x, qkv_proj).view(requests, -1, HEAD_SIZE)
        q = way(writer, *qkv.split_with_sizes(HEADS, 1))
        x = paged_attention(q, writer.cache, pages.view(requests, -1), schedule)
        x, _ = ops.rms_norm(ops.packed_linear(x.flatten(1), o_proj), norm, EPS, residual)
        return ops.packed_linear(ops.silu_and_mul(ops.packed_linear(x, gate_up_proj)), down_proj)

    ways = Writer.after_two_ordinary_kernels, Writer.four_dependent_launches, Writer.fused
    return timer.time_all({way.__name__: partial(layer, way) for way in ways}, COPIES, 8)[0]


def time_launches(tokens: int) -> dict[str, float]:
    writer = Writer(torch.arange(tokens, device=DEVICE), tokens)
    operands = values(COPIES, tokens, sum(HEADS), HEAD_SIZE)

    def launch(way: Way, copy: int) -> Tensor:
        return way(writer, *operands[copy].split_with_sizes(HEADS, 1))

    ways = Writer.write_alone, Writer.four_dependent_launches, Writer.fused
    return timer.time_all({way.__name__: partial(launch, way) for way in ways}, COPIES, 8)[0]


def show(label: str, results: dict[int, dict[str, float]]) -> None:
    names = [name.replace("_", " ") for name in next(iter(results.values()))]
    rows = [(size, *(f"{t:.1f}" for t in times.values())) for size, times in results.items()]
    print(text.table([(label, *names), *rows]), end="\n\n")


def main() -> None:
    shapes = (
        (sum(HEADS) * HEAD_SIZE, HIDDEN),
        (HIDDEN, HEADS[0] * HEAD_SIZE),
        (2 * INTERMEDIATE, HIDDEN),
        (HIDDEN, INTERMEDIATE),
    )
    weights = [
        [ops.pack(scratch.weight(DEVICE, torch.bfloat16, *shape)) for shape in shapes]
        for _ in range(COPIES)
    ]
    print(torch.cuda.get_device_name())
    show("requests", {requests: time_layers(requests, weights) for requests in (1, 16, 64)})
    show("tokens", {tokens: time_launches(tokens) for tokens in (1, 256, 8192, 32768)})


if __name__ == "__main__":
    main()
