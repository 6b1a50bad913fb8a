"""csrc/moe/experts_sort.cu, which groups the slots by expert."""

import ctypes
from collections.abc import Callable
from ctypes import c_int

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.moe.expert_operands import Routing, routing_fields
from kernel_routes.tiles import ceil_div

MOST_EXPERTS = 4096  # Their counters are in shared memory.
_THREADS = 1024
_MOST_BLOCKS = 64
_COUNT_BYTES = 12  # Of the runs, and of the tiles that each GEMM has dealt out.
_RUN_BYTES = 16
SPEC = KernelSpec(
    "experts_sort",
    (("THREADS", _THREADS), ("EXPERTS", MOST_EXPERTS)),
    _THREADS,
    8 * MOST_EXPERTS + 256,
)


class Arguments(ctypes.Structure):
    _fields_ = (("routing", Routing), ("run_rows", c_int), ("block_slots", c_int))


def most_runs(routing: Routing, run_rows: int) -> int:
    """Each expert's first run may hold one row, and each further one needs `run_rows` more."""
    used = min(routing.slots, routing.experts)
    return int(used + (routing.slots - used) // run_rows)


def table_bytes(routing: Routing, run_rows: int) -> list[int]:
    """Of each table that the sort fills, in the order of the routing's fields."""
    runs = _RUN_BYTES * most_runs(routing, run_rows)
    return [_COUNT_BYTES, runs, 4 * routing.slots, 4 * routing.slots]


def prepare(device: int, routing: Routing, run_rows: int) -> Callable[..., None]:
    """The result takes the routing's addresses."""
    blocks = min(ceil_div(routing.slots, _THREADS), _MOST_BLOCKS)
    arguments = Arguments(routing, run_rows, ceil_div(routing.slots, blocks))
    return launch.prepare(SPEC, device, (blocks, 1), arguments, *routing_fields())
