"""packed-kv's decode attention against the engine's, on a scratch cache of the model's heads."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from kernel_routes.autotune import stock_attention
from kernel_routes.autotune.benchmark import Benchmark, Case
from kernel_routes.autotune.decision import DEFAULT, STOCK
from kernel_routes.layers.attention.shape import AttentionShape
from kernel_routes.routes.packed_kv.scratch_batch import for_timing

# Requests, and the tokens of each. Latency bounds the first load, and bandwidth the last.
# None has over 16 requests, so the route must win at all of them.
_LOADS = {"cuda": ((1, 2048), (4, 4096), (16, 4096)), "cpu": ((1, 64), (16, 32))}


def _cases(engine: str, shape: AttentionShape, device: torch.device) -> Iterator[Case]:
    for requests, length in _LOADS[device.type]:
        step, ours = for_timing(shape, requests, length, device)
        calls = {STOCK: stock_attention.in_a_server(engine, step), DEFAULT: ours}
        yield Case(requests, len(step.keys), calls)


def of(engine: str, shapes: Iterable[AttentionShape]) -> Iterator[Benchmark]:
    """Layers that differ only in their window share one."""
    for shape in shapes:
        heads = f"{shape.query_heads} heads on {shape.kv_heads} of {shape.head_size}"
        timed = shape._replace(window=None, max_query_length=1)
        yield Benchmark(f"{heads}, pages of {shape.page_size}", partial(_cases, engine, timed))
