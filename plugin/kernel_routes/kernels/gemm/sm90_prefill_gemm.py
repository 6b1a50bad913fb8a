"""csrc/gemm/sm90_prefill_gemm.cu, for batches on packed weights that are bound by arithmetic."""

import ctypes
from collections.abc import Callable
from ctypes import c_char, c_int
from dataclasses import dataclass

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch, tensor_map
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.tensor_map import TensorMap
from kernel_routes.formats.stored import HEADER_BYTES, StoredWeight
from kernel_routes.kernels import operands
from kernel_routes.kernels.gemm import sm90_pipeline, sm90_stream_k
from kernel_routes.kernels.gemm.sm90_pipeline import BLOCK_ROWS, GROUPS, LINE_BYTES
from kernel_routes.kernels.gemm.sm90_stream_k import Cut, Shares, SharesStruct
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.tiles import TILE_COLUMNS, Gpu, ceil_div

_BAND_TOKENS = 2048
_MOST_ROUND_TOKENS = 176  # A wider tile's outputs leave in two rounds, to spare the rings.
_MOST_NARROW_TOKENS = 160  # Such a tile has no time for a second pair of barriers.
_COUNTER_BYTES = 8
_ALIGNMENT = 256


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, TensorMap) for name in ("x", "tiles", "out_windows")),
        ("weight", operands.StoredMatrix),
        *operands.pointers("bias", "out", "arrivals", "pieces"),
        ("shares", SharesStruct),
        *((name, c_int) for name in ("tokens", "outputs", "tile_tokens", "segment_stages", "band")),
        ("padding", c_char * 16),
    )


@dataclass(frozen=True)
class Schedule:
    tokens: int  # Of a tile: a multiple of 8.
    segments: int = 1
    cut: Cut = Cut.NONE

    def takes(self, rows: int, columns: int) -> bool:
        """Outputs must be whole 16-byte words, no segment empty, and a cut between subtrees."""
        stages = ceil_div(columns, TILE_COLUMNS)
        if rows % 8 or (self.segments - 1) * ceil_div(stages, self.segments) >= stages:
            return False
        if self.cut is Cut.HALVES:
            return self.segments >= 4 and stages % self.segments == 0
        return self.cut is Cut.NONE or self.segments == 1

    def shares(self, gpu: Gpu, tokens: int, rows: int, columns: int) -> Shares:
        tiles = ceil_div(tokens, self.tokens), ceil_div(rows, BLOCK_ROWS)
        stages = ceil_div(columns, TILE_COLUMNS)
        return sm90_stream_k.share_out(gpu.multiprocessors, *tiles, stages, self.cut)

    @property
    def round_tokens(self) -> int:
        rounds = ceil_div(self.tokens, _MOST_ROUND_TOKENS)
        return 16 * ceil_div(self.tokens, 16 * rounds)


def kernel_spec(
    schedule: Schedule, dtype: torch.dtype, *, fp32: bool, activation: Activation | None = None
) -> KernelSpec:
    macros = {
        "FP16": dtype == torch.float16,
        "OUT_FP32": fp32,
        "ACTIVATES": activation is not None,
        "GELU_TANH": activation is Activation.GELU_TANH,
        "SEGMENTS": schedule.segments,
        "ROUND_TOKENS": schedule.round_tokens,
        "SPLIT_BARRIERS": schedule.tokens > _MOST_NARROW_TOKENS,
    }
    if schedule.segments > 2:
        scratch_bytes = 4 * BLOCK_ROWS * schedule.tokens  # A level of the tree.
    else:
        scratch_bytes = GROUPS * schedule.round_tokens * LINE_BYTES
    return sm90_pipeline.kernel_spec("sm90_prefill_gemm", macros, schedule.tokens, scratch_bytes)


def prepare(
    device: int,
    x: Tensor,
    weight: StoredWeight,
    out: Tensor,
    schedule: Schedule,
    activation: Activation | None = None,
) -> Callable[[Tensor, StoredWeight, Tensor | None, Tensor], None]:
    """x's rows start on 16-byte boundaries. An activation needs a gate of whole row tiles."""
    if not schedule.takes(*weight.shape):
        raise ValueError(f"{schedule} cannot take a weight of shape {list(weight.shape)}.")
    rows_of_x = operands.dense_rows(x)
    is_dense = rows_of_x is x
    tokens = len(rows_of_x)
    outputs = weight.shape[0] // (2 if activation else 1)
    shares = schedule.shares(devices.gpu(device), tokens, *weight.shape)
    token_tiles = ceil_div(tokens, schedule.tokens)
    tile_tokens = ceil_div(tokens, token_tiles)
    arguments = Arguments(
        weight=operands.stored_matrix(weight),
        shares=SharesStruct(*shares[:-1]),
        tokens=tokens,
        outputs=outputs,
        tile_tokens=tile_tokens,
        segment_stages=ceil_div(shares.stages, schedule.segments),
        band=ceil_div(token_tiles, ceil_div(tokens, _BAND_TOKENS)),
    )
    spec = kernel_spec(schedule, x.dtype, fp32=out.dtype == torch.float32, activation=activation)
    maps = {
        "x": tensor_map.encoder(device, rows_of_x, tile_tokens),
        "tiles": sm90_pipeline.tiles_encoder(device, weight.shape),
        "out_windows": tensor_map.window_encoder(device, tokens, outputs, schedule.round_tokens),
    }
    fields = "weight.header", "weight.bytes", "bias", "out", "arrivals", "pieces"
    run = launch.prepare(spec, device, (shares.blocks, 1), arguments, *fields, **maps)
    counter_bytes = _ALIGNMENT * ceil_div(shares.places * GROUPS * _COUNTER_BYTES, _ALIGNMENT)
    workspace_bytes = counter_bytes + shares.places * 4 * BLOCK_ROWS * schedule.tokens
    allocate = operands.allocator(torch.empty(workspace_bytes, dtype=torch.uint8, device="meta"))

    def fill(x: Tensor, weight: StoredWeight, bias: Tensor | None, out: Tensor) -> None:
        x = x if is_dense else operands.dense_rows(x)
        # Each call has its own, so streams and graphs share none.
        workspace = allocate(x)[0] if workspace_bytes else None
        arrivals = operands.address_of(workspace)
        header, target = weight.data.data_ptr(), out.data_ptr()
        pointers = operands.address_of(bias), target, arrivals, arrivals + counter_bytes
        run(header, weight.nbytes, *pointers, x.data_ptr(), header + HEADER_BYTES, target)

    return fill
