"""The macros and the shared memory of csrc/gemm/sm90_pipeline.cuh."""

import torch

from kernel_routes.cuda import tensor_map
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.launch import Encode
from kernel_routes.formats.packed import TILE_BYTES, PackedWeight
from kernel_routes.formats.tiling import LANES, tile_counts
from kernel_routes.kernels import operands
from kernel_routes.kernels.formats.unpack import SLOT_BYTES
from kernel_routes.tiles import TILE_COLUMNS, TILE_ROWS

GROUPS = 2  # Warpgroups of consumers.
ROW_TILES = 4 * GROUPS
BLOCK_ROWS = ROW_TILES * TILE_ROWS
LINE_BYTES = 2 * TILE_COLUMNS  # One token's activations in a stage, or its outputs of a warpgroup.
_THREADS = (4 + ROW_TILES) * LANES
_SHARED_BYTES = 227 << 10
_BARRIER_BYTES = 2 << 10  # With their padding.
_MOST_STAGES = 8


def kernel_spec(name: str, macros: dict[str, int], tokens: int, scratch_bytes: int) -> KernelSpec:
    """The ring takes what the kernel's scratch leaves."""
    free = _SHARED_BYTES - _BARRIER_BYTES - scratch_bytes
    stages = min(_MOST_STAGES, free // (tokens * LINE_BYTES + ROW_TILES * SLOT_BYTES))
    sizes = {"TOKENS": tokens, "STAGES": stages}
    macros = operands.reader_of(PackedWeight)[0] | macros | sizes
    return KernelSpec(name, tuple(macros.items()), _THREADS, _SHARED_BYTES, arch_specific=True)


def tiles_encoder(device: int, shape: tuple[int, ...]) -> Encode:
    """For a packed weight of this shape, in boxes of half a stage."""
    row_tiles, column_tiles = tile_counts(*shape)
    words = torch.empty(row_tiles, column_tiles * TILE_BYTES // 8, dtype=torch.int64, device="meta")
    return tensor_map.encoder(device, words, ROW_TILES // 2, TILE_BYTES)
