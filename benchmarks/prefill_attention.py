"""Prefill attention, beside vLLM's FlashAttention 3 and torch's own attention.

    python benchmarks/prefill_attention.py

Run it on Hopper, in vLLM's environment. FlashAttention reads pages of 64 tokens, as in vLLM, and
has its schedule made ahead. The other two read dense keys and values.
"""

import argparse
from dataclasses import dataclass

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from kernel_routes import text
from kernel_routes.autotune import timer
from kernel_routes.ops.prefill_attention import prefill_attention

PAGE_SIZE = 64


@dataclass(frozen=True)
class Point:
    batch: int
    queries: int
    keys: int
    kv_heads: int = 8
    group: int = 4
    head_size: int = 128

    def __str__(self) -> str:
        heads = f"{self.kv_heads} x {self.group} x {self.head_size}"
        return f"{heads}, {self.batch} x {self.queries} of {self.keys}"

    def flops(self) -> float:
        scores = self.batch * self.queries * (self.keys - (self.queries - 1) / 2)
        return 4 * scores * self.kv_heads * self.group * self.head_size


POINTS = [
    Point(1, 704, 704),
    Point(8, 1024, 1024),
    Point(1, 4096, 4096),
    Point(1, 12032, 12032),
    Point(1, 2048, 32768),
    Point(1, 64, 8192),
    Point(1, 4096, 4096, kv_heads=2, group=7, head_size=64),
    Point(1, 4096, 4096, kv_heads=4, group=2, head_size=256),
]


class Case:
    def __init__(self, point: Point) -> None:
        self.point = point
        query_shape = point.batch * point.queries, point.kv_heads * point.group, point.head_size
        key_shape = point.batch * point.keys, point.kv_heads, point.head_size
        self.q = torch.randn(query_shape, dtype=torch.bfloat16)
        self.k = torch.randn(key_shape, dtype=torch.bfloat16)
        self.v = torch.randn(key_shape, dtype=torch.bfloat16)
        self.query_starts = torch.arange(point.batch + 1, dtype=torch.int32) * point.queries
        self.key_starts = torch.arange(point.batch + 1, dtype=torch.int32) * point.keys

    def ours(self) -> timer.Call:
        operands = self.q, self.k, self.v, self.query_starts, self.key_starts
        return lambda _: prefill_attention(*operands)

    def by_torch(self) -> timer.Call:
        point = self.point
        tensors = self.q, self.k, self.v
        q, k, v = (x.unflatten(0, (point.batch, -1)).transpose(1, 2) for x in tensors)
        with torch.device("cpu"):
            mask = causal_lower_right(point.queries, point.keys)
        return lambda _: scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    def flash(self) -> timer.Call:
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        point = self.point
        k, v = (x.unflatten(0, (-1, PAGE_SIZE)) for x in (self.k, self.v))
        lengths = self.key_starts.diff()
        table = torch.arange(len(k), dtype=torch.int32).view(point.batch, -1)
        sizes = point.batch, point.queries, point.keys, self.q.shape[1], *self.k.shape[1:]
        schedule = get_scheduler_metadata(
            *sizes, lengths, cu_seqlens_q=self.query_starts, page_size=PAGE_SIZE, causal=True
        )
        queries = point.queries, self.query_starts
        paging = {"seqused_k": lengths, "block_table": table, "scheduler_metadata": schedule}
        return lambda _: flash_attn_varlen_func(
            self.q, k, v, *queries, point.keys, causal=True, fa_version=3, **paging
        )


def measure(point: Point) -> tuple[object, ...]:
    case = Case(point)
    calls = {"flash": case.flash(), "torch": case.by_torch(), "ours": case.ours()}
    _, microseconds = timer.time_all(calls, copies=1, least_calls=4)
    ours = microseconds["ours"]
    times = (round(each, 1) for each in microseconds.values())
    return point, *times, round(microseconds["flash"] / ours, 2), round(point.flops() / ours / 1e6)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("FlashAttention 3 needs a Hopper GPU")
    with torch.device("cuda"):
        rows = [measure(point) for point in POINTS]
    point = "KV heads x group x size, batch x queries of keys"
    head = point, "FlashAttention 3, µs", "torch, µs", "ours, µs", "speed-up", "TFLOP/s"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(text.table([head, *rows]))


if __name__ == "__main__":
    main()
