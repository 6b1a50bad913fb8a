"""The self-check of the linear routes: every kernel that a weight's batches will take."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from kernel_routes.autotune import scratch, self_check
from kernel_routes.cuda import device as devices
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.gemm import heuristics, runtime
from kernel_routes.kernels.gemm.heuristics import Fallback, Gemm
from kernel_routes.kernels.operands import Weight
from kernel_routes.ops import join_partials
from kernel_routes.ops.embedding import packed_embedding
from kernel_routes.tiles import Gpu

# The kernels are chosen for the real sizes, and then run on fewer rows and tokens.
_MOST_WEIGHTS = 1 << 24
_TOKEN_STEP = 256
_CPU_TOKENS = 3  # The CPU has one path for any batch.


def _choices(gpu: Gpu, gemm: Gemm) -> Iterator[tuple[bool, Any]]:
    """Our launches for this GEMM, each with whether it reads an unpacked weight."""
    x, (weight,), (out,), *_ = gemm
    rows, columns = weight.shape
    choice = heuristics.choose(gpu, gemm)
    if choice is Fallback.UNPACK or choice is Fallback.KEPT_WEIGHT:
        band = heuristics.band_rows(rows, columns) if choice is Fallback.UNPACK else rows
        for height in sorted({min(band, rows), rows % band} - {0}):
            weights = [x.new_empty((height, columns))]
            outs = [out.new_empty((len(x), height))]
            yield from _choices(gpu, gemm._replace(weights=weights, outs=outs))
    elif choice is not Fallback.CUBLAS:
        yield isinstance(weight, Tensor), choice


def _batches(gpu: Gpu, like: Weight, out: torch.dtype, segments: int | None) -> dict[Any, int]:
    """The tokens to try each choice with."""
    found: dict[Any, int] = {}
    for tokens in heuristics.BATCHES:
        x = torch.empty((tokens, like.shape[1]), dtype=like.dtype, device="meta")
        gemm = Gemm(x, [like], [x.new_empty((tokens, like.shape[0]), dtype=out)], segments)
        for choice in _choices(gpu, gemm):
            # Fewer tokens, with the same remainder in the last block.
            fewer = _TOKEN_STEP + 1 + (tokens - 1) % _TOKEN_STEP
            found.setdefault(choice, min(tokens, fewer))
    return found


def gemms(
    device: torch.device,
    shape: tuple[int, int],
    dtype: torch.dtype,
    kind: type[StoredWeight] | None,
    keeps_unpacked: bool,
    segments: int | None,
    fp32: bool,
) -> None:
    rows = scratch.cut(shape[0], _MOST_WEIGHTS // shape[1])
    columns = shape[1]
    plain = scratch.weight(device, dtype, rows, columns)
    bias = scratch.values(device, dtype, rows)
    held: Weight = plain
    like: Weight = plain.new_empty(shape, device="meta")
    if kind is not None:
        held = self_check.stored(kind, plain, keep_original=keeps_unpacked)
        like = dataclasses.replace(held, shape=shape)
    index = devices.index_of(plain)
    out_dtype = torch.float32 if fp32 else dtype
    batches = {(False, None): _CPU_TOKENS}
    if index is not None:
        batches = _batches(devices.gpu(index), like, out_dtype, segments)
    for (is_plain, choice), tokens in batches.items():
        x = scratch.values(device, dtype, tokens, columns)
        weights = [plain if is_plain else held]
        outs = [x.new_full((tokens, rows), math.nan, dtype=out_dtype)]
        fill = runtime.prepare(index, Gemm(x, weights, outs, segments), choice)
        fill(x, weights, bias, outs)
        what = f"{shape[0]} x {columns} at {tokens} tokens"
        if choice:
            what += f" ({choice})"
        self_check.require_close(what, outs[0], linear(x, plain, bias))


def lookups(device: torch.device, columns: int, dtype: torch.dtype) -> None:
    table = scratch.weight(device, dtype, 40, columns)
    packed = self_check.stored(PackedWeight, table, keep_original=False)
    for kind in (torch.int32, torch.int64):
        ids = torch.arange(len(table), dtype=kind, device=device).flip(0)
        self_check.require_close("an embedding", packed_embedding(ids, packed), table.flip(0))


def reductions(device: torch.device, shards: int, dtype: torch.dtype) -> None:
    parts = scratch.values(device, torch.float32, shards, 3, 200)
    self_check.require_close(f"a sum of {shards} ranks", join_partials(parts, dtype), parts.sum(0))
