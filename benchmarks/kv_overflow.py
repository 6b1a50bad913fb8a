"""What the packed KV cache's overflow costs: pinning the pool, and a cache that is all overflow.

    python benchmarks/kv_overflow.py

The shapes are Qwen3-8B's. It needs a GPU from sm_80 on.
"""

import argparse
import time

import torch

from kernel_routes import text
from kernel_routes.autotune import timer
from kernel_routes.formats.kv_cache import PackedKVCache, slot_bytes
from kernel_routes.formats.kv_pool import OverflowPool
from kernel_routes.ops.kv_cache import write_kv_cache
from kernel_routes.ops.paged_attention import AttentionSchedule, paged_attention

LAYERS, QUERY_HEADS, KV_HEADS, HEAD_SIZE = 36, 32, 8, 128
BATCH, LENGTH, PAGE_SIZE = 16, 4096, 16
STEP_TOKENS = 8192
TOKENS = BATCH * LENGTH
SLOTS = TOKENS * KV_HEADS


def prepare(*, overflows: bool, device_entries: int) -> dict[str, timer.Call]:
    rows = torch.randn(2, TOKENS, KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16)
    if overflows:
        rows[..., ::4] = 0
    shape = TOKENS // PAGE_SIZE, KV_HEADS, PAGE_SIZE, slot_bytes(HEAD_SIZE)
    pool = OverflowPool(HEAD_SIZE, device_entries, rows.device)
    cache = PackedKVCache(torch.zeros(shape, dtype=torch.uint8), pool)
    slots = torch.arange(TOKENS)
    pool.reserve(SLOTS)
    write_kv_cache(cache, *rows, slots)
    pool.check()

    q = torch.randn(BATCH, QUERY_HEADS, HEAD_SIZE, dtype=torch.bfloat16)
    table = torch.randperm(shape[0], dtype=torch.int32).view(BATCH, -1)
    schedule = AttentionSchedule(
        cache, query_heads=QUERY_HEADS, max_sequences=BATCH, max_length=LENGTH
    )
    schedule.update(torch.arange(BATCH + 1).int(), torch.full((BATCH,), LENGTH).int())
    step = *rows[:, :STEP_TOKENS], slots[:STEP_TOKENS]
    return {
        "attention": lambda _: paged_attention(q, cache, table, schedule),
        "write": lambda _: write_kv_cache(cache, *step),  # Each slot keeps its entry.
    }


def prepare_all() -> dict[str, dict[str, timer.Call]]:
    with torch.device("cuda"):
        return {
            "none": prepare(overflows=False, device_entries=SLOTS),
            "all, on the GPU": prepare(overflows=True, device_entries=SLOTS),
            "all, in host memory": prepare(overflows=True, device_entries=0),
        }


def report(cases: dict[str, dict[str, timer.Call]]) -> None:
    rows = [("overflow", f"attention at {BATCH} x {LENGTH}, µs", f"writing {STEP_TOKENS}, µs")]
    for name, calls in cases.items():
        _, microseconds = timer.time_all(calls, copies=1, least_calls=4)
        rows.append((name, f"{microseconds['attention']:.1f}", f"{microseconds['write']:.1f}"))
    print(text.table(rows))

    pool = OverflowPool(HEAD_SIZE, 1 << 16, "cuda")
    started = time.perf_counter()
    pool.preallocate(STEP_TOKENS * LAYERS * KV_HEADS)
    seconds = time.perf_counter() - started
    print(f"Pinning {text.size(pool.stats().host_bytes)} took {seconds:.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    report(prepare_all())


if __name__ == "__main__":
    main()
