"""csrc/moe/sm90_experts.cu, for experts that see many tokens."""

import ctypes
from collections.abc import Callable
from ctypes import c_char
from typing import NamedTuple

import torch

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch, tensor_map
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.tensor_map import TensorMap
from kernel_routes.formats.packed import TILE_BYTES, PackedWeight
from kernel_routes.formats.stored import HEADER_BYTES
from kernel_routes.formats.tiling import LANES, tile_counts
from kernel_routes.kernels import operands
from kernel_routes.kernels.formats.unpack import SLOT_BYTES
from kernel_routes.kernels.moe.expert_operands import ExpertGemm, Projection, Routing, gemm_fields
from kernel_routes.tiles import TILE_COLUMNS, TILE_ROWS

_PRODUCERS = 4  # Warps.
_HALF_TILES = 4  # Row tiles in each half of a block, such as the gate's.
_BOX_ROWS = 64
_TRADED_BYTES = 16 << 10  # Where the gate's warps and up's exchange their sums.
_MULTIPROCESSOR_BYTES = 228 << 10
_RESERVED_BYTES = 1 << 10  # For each block.
# Where two blocks share a multiprocessor, it gets so many in all. Fewer end unevenly, and with
# more, a skewed routing leaves too many idle.
_SHARING_BLOCKS = 8


class Arguments(ctypes.Structure):
    _fields_ = (
        ("tiles", TensorMap),
        ("x", TensorMap),
        ("gemm", ExpertGemm),
        ("padding", c_char * (-ctypes.sizeof(ExpertGemm) % 64)),
    )


class Schedule(NamedTuple):
    tokens: int  # The most in a run.

    @property
    def resident_blocks(self) -> int:
        """With few sums, two fit a multiprocessor, and each hides the other's start and end."""
        return 2 if self.tokens <= 64 else 1

    @property
    def spreads(self) -> bool:
        """Whether x is first copied to a row for each slot. Gathering is too slow for long runs."""
        return self.tokens > 128


def kernel_spec(schedule: Schedule, projection: Projection) -> KernelSpec:
    stage_bytes = 2 * schedule.tokens * TILE_COLUMNS + 2 * _HALF_TILES * SLOT_BYTES
    other_bytes = 1024 + (_TRADED_BYTES if projection.activation else 0)
    block_bytes = _MULTIPROCESSOR_BYTES // schedule.resident_blocks - _RESERVED_BYTES
    stages = (block_bytes - other_bytes) // stage_bytes
    macros = operands.reader_of(PackedWeight)[0] | projection.macros()
    macros |= {"PACKED": projection.kind is not None, "TOKENS": schedule.tokens, "STAGES": stages}
    macros["RESIDENT"] = schedule.resident_blocks
    macros["GATHERS"] = projection.activation is not None and not schedule.spreads
    sizes = (_PRODUCERS + 2 * _HALF_TILES) * LANES, stages * stage_bytes + other_bytes
    return KernelSpec("sm90_experts", tuple(macros.items()), *sizes, arch_specific=True)


def prepare(
    device: int, projection: Projection, routing: Routing, most_runs: int, schedule: Schedule
) -> Callable[..., None]:
    """The result takes an address for each of `gemm_fields`. The slots must be sorted."""
    experts, rows, columns = projection.weight.shape
    if projection.kind is None:
        lines = torch.empty(experts * rows, columns, dtype=torch.int16, device="meta")
        encoder = tensor_map.encoder(device, lines, _HALF_TILES * TILE_ROWS)
    else:
        row_tiles, column_tiles = tile_counts(experts, rows, columns)
        words = column_tiles * TILE_BYTES // 8
        lines = torch.empty(row_tiles, words, dtype=torch.int64, device="meta")
        encoder = tensor_map.encoder(device, lines, _HALF_TILES, TILE_BYTES)
    work = most_runs * projection.blocks_of_a_run(_HALF_TILES * TILE_ROWS)
    blocks = _SHARING_BLOCKS if schedule.resident_blocks > 1 else 1
    grid = min(work, blocks * devices.gpu(device).multiprocessors), 1
    arguments = Arguments(gemm=projection.arguments(routing))
    spec = kernel_spec(schedule, projection)
    fields = gemm_fields("gemm.")
    maps = {"tiles": encoder, "x": tensor_map.encoder(device, projection.x, _BOX_ROWS)}
    run = launch.prepare(spec, device, grid, arguments, *fields, **maps)

    def multiply(*addresses: int) -> None:
        x, _, _, plain, header, _ = addresses[-6:]
        first_tile = plain or header + HEADER_BYTES
        run(*addresses, first_tile, x)

    return multiply
