"""csrc/gemm/gated_down.cu, gated_mix.cu and gated_finish.cu. With no tile, a large-batch kernel."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_uint32, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.counters import CounterRing
from kernel_routes.formats.tiling import LANES
from kernel_routes.kernels.gemm import heuristics, plain_gemm
from kernel_routes.kernels.gemm.decode_gemm import core_macros
from kernel_routes.kernels.operands import Matrix, allocator, is_aligned, matrix, pointers
from kernel_routes.tiles import DOWN_SEGMENTS, DOWN_SPLITS, Tile, ceil_div

# Takes the weight, its activation, and the GEMM's other two matrices with a row for each token.
Fill = Callable[[Tensor, Tensor, Tensor, Tensor], None]
_THREADS = 128  # Of the finishing kernel.
_GEMM_TOKENS = 2048  # A launch takes no more, which bounds the FP32 sums in between.
_COUNTERS = 1 << 18


class DownOutputs(ctypes.Structure):
    _fields_ = (
        *pointers("lowrank", "inject"),
        *((name, c_int) for name in ("rank", "rows", "streams", "rounds_sums")),
    )


class MixOutputs(ctypes.Structure):
    _fields_ = (("xn", Matrix), ("out", c_void_p), ("hidden", c_int), ("rounds_sums", c_int))


class DownArguments(ctypes.Structure):
    _fields_ = (
        ("x", Matrix),
        ("weight", Matrix),
        ("outputs", DownOutputs),
        ("inboxes", c_void_p),
        ("first_counter", c_uint32),
    )


class MixArguments(ctypes.Structure):
    _fields_ = (("lowrank", Matrix), ("weight", Matrix), ("outputs", MixOutputs))


class FinishArguments(ctypes.Structure):
    _fields_ = (
        ("sums", c_void_p),
        ("tokens", c_int),
        ("columns", c_int),
        ("down", DownOutputs),
        ("mix", MixOutputs),
    )


_counters = CounterRing(_COUNTERS)


def kernel_spec(kernel: str, tile: Tile, dtype: torch.dtype, *, aligned: bool) -> KernelSpec:
    macros = core_macros(tile, dtype, aligned=aligned)
    if kernel == "down":
        macros |= {"SPLITS": DOWN_SPLITS, "CLUSTER": tile.cluster > 0, "COUNTERS": _COUNTERS}
    threads = tile.segments * LANES
    return KernelSpec(f"gated_{kernel}", tuple(macros.items()), threads, tile.shared_bytes)


def finish_spec(kernel: str, dtype: torch.dtype, parts: int) -> KernelSpec:
    """`parts` counts down's splits of K, or the mix's streams."""
    macros: dict[str, int] = {"FP16": dtype == torch.float16, "MIX": kernel == "mix"}
    macros |= {"PARTS": parts, "THREADS": _THREADS}
    return KernelSpec("gated_finish", tuple(macros.items()), _THREADS, 0)


def _prepare_gemm(
    device: int, weight: Tensor, x: Tensor, splits: int, outputs: DownOutputs | MixOutputs
) -> Fill:
    """FP32 sums in that many splits of K, which a second kernel finishes."""
    shape = splits, len(x), len(weight)
    if isinstance(outputs, DownOutputs):
        segments = DOWN_SEGMENTS
        finish = finish_spec("down", x.dtype, splits)
        arguments = FinishArguments(None, len(x), len(weight), down=outputs)
        fields = "down.lowrank", "down.inject"
    else:
        segments = 1
        finish = finish_spec("mix", x.dtype, len(weight) // outputs.hidden)
        arguments = FinishArguments(None, len(x), outputs.hidden, mix=outputs)
        fields = "mix.xn.data", "mix.out"
    sums = torch.empty(shape, dtype=torch.float32, device="meta")
    schedule = heuristics.choose_plain_schedule(devices.gpu(device), x, weight, sums, segments)
    multiply = plain_gemm.prepare_sums(device, x, weight, sums, segments, schedule.cluster)
    grid = len(x), ceil_div(arguments.columns, _THREADS)
    run = launch.prepare(finish, device, grid, arguments, "sums", *fields)
    allocate = allocator(sums)

    def fill(weight: Tensor, x: Tensor, first: Tensor, second: Tensor) -> None:
        (sums,) = allocate(x)
        multiply(x, weight, None, sums)
        run(sums.data_ptr(), first.data_ptr(), second.data_ptr())

    return fill


def _in_chunks(step: int, prepare: Callable[..., Fill], *matrices: Tensor) -> Fill:
    """More tokens than fit take more launches."""
    if len(matrices[0]) <= step:
        return prepare(*matrices)
    fills = [prepare(*chunk) for chunk in zip(*(m.split(step) for m in matrices), strict=True)]

    def fill(weight: Tensor, *matrices: Tensor) -> None:
        for each, *chunk in zip(fills, *(m.split(step) for m in matrices), strict=True):
            each(weight, *chunk)

    return fill


def prepare_down(
    device: int,
    tile: Tile | None,
    streams: int,
    rounds: bool,
    weight: Tensor,
    xn: Tensor,
    lowrank: Tensor,
    inject: Tensor,
) -> Fill:
    """The result takes the last four arguments."""
    rank = lowrank.shape[1]
    weight = weight[: rank + inject.shape[1]]  # Any further rows are padding.
    outputs = DownOutputs(None, None, rank, len(weight), streams, rounds)

    def prepare(x: Tensor, *_: Tensor) -> Fill:
        if tile is None:
            return _prepare_gemm(device, weight, x, heuristics.gated_down_splits(len(x)), outputs)
        row_blocks = ceil_div(len(weight), tile.rows)
        spec = kernel_spec("down", tile, x.dtype, aligned=is_aligned(x) and is_aligned(weight))
        arguments = DownArguments(matrix(x), matrix(weight), outputs)
        fields = "weight.data", "x.data", "outputs.lowrank", "outputs.inject", "inboxes"
        grid = row_blocks * DOWN_SPLITS, 1
        run = launch.prepare(spec, device, grid, arguments, *fields, "first_counter")
        inbox_floats = row_blocks * DOWN_SPLITS * tile.tokens * tile.rows

        def fill(weight: Tensor, x: Tensor, lowrank: Tensor, inject: Tensor) -> None:
            addresses = weight.data_ptr(), x.data_ptr(), lowrank.data_ptr(), inject.data_ptr()
            if tile.cluster:
                run(*addresses)
            else:  # The splits meet in global memory.
                inboxes = x.new_empty(inbox_floats, dtype=torch.float32)
                run(*addresses, inboxes.data_ptr(), _counters.take(row_blocks))

        return fill

    return _in_chunks(tile.tokens if tile else _GEMM_TOKENS, prepare, xn, lowrank, inject)


def prepare_mix(
    device: int,
    tile: Tile | None,
    rounds: bool,
    weight: Tensor,
    lowrank: Tensor,
    xn: Tensor,
    out: Tensor,
) -> Fill:
    """The result takes the last four arguments."""

    def prepare(x: Tensor, xn: Tensor, out: Tensor) -> Fill:
        tokens, hidden = out.shape
        outputs = MixOutputs(matrix(xn), None, hidden, rounds)
        if tile is None:
            return _prepare_gemm(device, weight, x, 1, outputs)
        spec = kernel_spec("mix", tile, x.dtype, aligned=is_aligned(x) and is_aligned(weight))
        grid = ceil_div(hidden, tile.rows) * ceil_div(tokens, tile.tokens), 1
        arguments = MixArguments(matrix(x), matrix(weight), outputs)
        fields = "weight.data", "lowrank.data", "outputs.xn.data", "outputs.out"
        run = launch.prepare(spec, device, grid, arguments, *fields)
        return lambda *tensors: run(*map(Tensor.data_ptr, tensors))

    return _in_chunks(len(lowrank) if tile else _GEMM_TOKENS, prepare, lowrank, xn, out)
