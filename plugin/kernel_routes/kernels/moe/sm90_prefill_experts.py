"""csrc/moe/sm90_prefill_experts.cu, for packed experts that see many tokens."""

import ctypes
from collections.abc import Callable
from ctypes import c_char
from dataclasses import dataclass

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch, tensor_map
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.tensor_map import TensorMap
from kernel_routes.formats.stored import HEADER_BYTES
from kernel_routes.kernels.gemm import sm90_pipeline
from kernel_routes.kernels.gemm.sm90_pipeline import BLOCK_ROWS, GROUPS, LINE_BYTES
from kernel_routes.kernels.moe.expert_operands import ExpertGemm, Projection, Routing, gemm_fields

_BOX_ROWS = 32
# The first GEMM's epilogue and the second's take so many tokens at a time.
_TRADED_TOKENS = 32
_STORED_TOKENS = 64


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, TensorMap) for name in ("tiles", "x", "out_windows")),
        ("gemm", ExpertGemm),
        ("padding", c_char * (-ctypes.sizeof(ExpertGemm) % 64)),
    )


@dataclass(frozen=True)
class Schedule:
    # The most in a run. Two warps cannot gather more rows as fast as they are multiplied.
    tokens: int = 192


def kernel_spec(schedule: Schedule, projection: Projection) -> KernelSpec:
    if projection.activation:
        round_tokens = _TRADED_TOKENS
        scratch_bytes = 4 * BLOCK_ROWS * round_tokens  # Half of the FP32 sums, in two buffers.
    else:
        round_tokens = _STORED_TOKENS
        scratch_bytes = GROUPS * LINE_BYTES * round_tokens
    macros = projection.macros() | {"ROUND_TOKENS": round_tokens, "SPLIT_BARRIERS": True}
    return sm90_pipeline.kernel_spec("sm90_prefill_experts", macros, schedule.tokens, scratch_bytes)


def prepare(
    device: int, projection: Projection, routing: Routing, most_runs: int, schedule: Schedule
) -> Callable[..., None]:
    """The result takes an address for each of `gemm_fields`. The slots must be sorted."""
    tiles = most_runs * projection.blocks_of_a_run(BLOCK_ROWS // 2)
    grid = min(tiles, devices.gpu(device).multiprocessors), 1
    out_shape = routing.slots, projection.outputs
    maps = {
        "tiles": sm90_pipeline.tiles_encoder(device, projection.weight.shape),
        "x": tensor_map.encoder(device, projection.x, _BOX_ROWS),
        "out_windows": tensor_map.window_encoder(device, *out_shape, _STORED_TOKENS),
    }
    arguments = Arguments(gemm=projection.arguments(routing))
    spec = kernel_spec(schedule, projection)
    run = launch.prepare(spec, device, grid, arguments, *gemm_fields("gemm."), **maps)

    def multiply(*addresses: int) -> None:
        x, _, out, _, header, _ = addresses[-6:]
        run(*addresses, header + HEADER_BYTES, x, out)

    return multiply
