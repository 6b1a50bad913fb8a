"""Arguments and launch of csrc/gated_down.cu, gated_mix.cu and gated_finish.cu."""

import ctypes
import functools
import threading
from ctypes import c_int, c_uint32, c_void_p

import torch
from torch import Tensor

from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.launch import load_kernel
from kernel_routes.formats.tiling import LANES
from kernel_routes.ops import gemm_cuda
from kernel_routes.ops.linear_cuda import Matrix, core_macros, is_aligned, matrix
from kernel_routes.tiles import DOWN_SEGMENTS, DOWN_SPLITS, SEGMENTS, Tile, ceil_div

_FINISH_THREADS = 128
_GEMM_TOKENS = 2048  # A launch takes no more, which bounds the FP32 sums in between.
_COUNTERS = 1 << 18


class DownOutputs(ctypes.Structure):
    _fields_ = (
        ("lowrank", c_void_p),
        ("inject", c_void_p),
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


class _Counters:
    """Hands them out in a circle, so that launches that run at once on two streams share none."""

    def __init__(self) -> None:
        self._next, self._lock = 0, threading.Lock()

    def take(self, count: int) -> int:
        with self._lock:
            first, self._next = self._next, (self._next + count) % _COUNTERS
        return first


_counters = _Counters()


@functools.cache
def kernel_spec(kernel: str, tile: Tile, dtype: torch.dtype, *, aligned: bool) -> KernelSpec:
    macros = core_macros(tile, dtype, aligned=aligned)
    if kernel == "down":
        macros |= {"SPLITS": DOWN_SPLITS, "CLUSTER": tile.cluster > 0, "COUNTERS": _COUNTERS}
    threads = tile.segments * LANES
    return KernelSpec(f"gated_{kernel}", tuple(macros.items()), threads, tile.shared_bytes)


@functools.cache
def finish_spec(kernel: str, dtype: torch.dtype, parts: int) -> KernelSpec:
    """`parts` counts down's splits of K, or the mix's streams."""
    macros = {
        "FP16": dtype == torch.float16,
        "MIX": kernel == "mix",
        "PARTS": parts,
        "THREADS": _FINISH_THREADS,
    }
    return KernelSpec("gated_finish", tuple(macros.items()), _FINISH_THREADS, 0)


def _finish(spec: KernelSpec, device: int, arguments: FinishArguments) -> None:
    grid = arguments.tokens, ceil_div(arguments.columns, _FINISH_THREADS)
    load_kernel(spec, device).launch(grid, arguments)


def _down_splits(tokens: int) -> int:
    """Few tokens make few output tiles, so more blocks share each one's K."""
    return 16 if tokens <= 256 else 8 if tokens <= 512 else DOWN_SEGMENTS // SEGMENTS


def down(
    xn: Tensor,
    weight: Tensor,
    lowrank: Tensor,
    inject: Tensor,
    streams: int,
    round_sums: bool,
    tile: Tile | None,
) -> None:
    """With no tile, by the large-batch kernel. More tokens than fit take more launches."""
    device, rows = xn.get_device(), len(weight)
    step = tile.tokens if tile else _GEMM_TOKENS
    for start in range(0, len(xn), step):
        x, addresses = xn[start : start + step], (t[start:].data_ptr() for t in (lowrank, inject))
        outputs = DownOutputs(*addresses, lowrank.shape[1], rows, streams, round_sums)
        if tile is None:
            sums = gemm_cuda.partial_sums(x, weight, DOWN_SEGMENTS, _down_splits(len(x)))
            finishing = FinishArguments(sums.data_ptr(), len(x), rows, down=outputs)
            _finish(finish_spec("down", x.dtype, len(sums)), device, finishing)
            continue
        arguments = DownArguments(matrix(x), matrix(weight), outputs)
        row_blocks = ceil_div(rows, tile.rows)
        if not tile.cluster:
            shape = row_blocks, DOWN_SPLITS, tile.tokens, tile.rows
            inboxes = x.new_empty(shape, dtype=torch.float32)
            arguments.inboxes, arguments.first_counter = (
                inboxes.data_ptr(),
                _counters.take(row_blocks),
            )
        aligned = is_aligned(arguments.x) and is_aligned(arguments.weight)
        kernel = load_kernel(kernel_spec("down", tile, x.dtype, aligned=aligned), device)
        kernel.launch((row_blocks * DOWN_SPLITS, 1), arguments)


def mix(
    lowrank: Tensor, xn: Tensor, weight: Tensor, out: Tensor, round_sums: bool, tile: Tile | None
) -> None:
    """With no tile, by the large-batch kernel."""
    device, hidden = xn.get_device(), out.shape[1]
    if tile:
        outputs = MixOutputs(matrix(xn), out.data_ptr(), hidden, round_sums)
        arguments = MixArguments(matrix(lowrank), matrix(weight), outputs)
        aligned = is_aligned(arguments.lowrank) and is_aligned(arguments.weight)
        blocks = ceil_div(hidden, tile.rows) * ceil_div(len(out), tile.tokens)
        kernel = load_kernel(kernel_spec("mix", tile, xn.dtype, aligned=aligned), device)
        kernel.launch((blocks, 1), arguments)
        return
    for x, streams, part in zip(*(t.split(_GEMM_TOKENS) for t in (lowrank, xn, out)), strict=True):
        sums = gemm_cuda.partial_sums(x, weight, segments=1, splits=1)
        outputs = MixOutputs(matrix(streams), part.data_ptr(), hidden, round_sums)
        finishing = FinishArguments(sums.data_ptr(), len(x), hidden, mix=outputs)
        _finish(finish_spec("mix", x.dtype, len(weight) // hidden), device, finishing)
