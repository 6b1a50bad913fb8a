"""Launcher of csrc/attention/{sm80,sm90}_prefill_attention.cu."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int, c_int64, c_uint32, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.cuda import launch, tensor_map
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.cuda.counters import CounterRing
from kernel_routes.errors import RouteError
from kernel_routes.kernels.attention.heuristics import ATTENTION_ORDERS, MIN_ATTENTION_ARCH
from kernel_routes.kernels.attention.paged_attention import Output, order_macros
from kernel_routes.kernels.operands import address_of, pointers
from kernel_routes.tiles import HOPPER, Gpu

_QUERY_ROWS = 128
_VALUE_COLUMNS = 128  # The most that one tile sums.
_BOX_COLUMNS = 64
_SM80_STAGES = 2
_SM90_STAGES = 4
_OTHER_BYTES = 17 * 1024  # Parked sums, barriers and the tiles' descriptions.
_SECTION_BYTES = 16 << 20  # Of keys and values that are read at one time, and should stay in L2.
_COUNTERS = 1 << 14
_counters = CounterRing(_COUNTERS)


class DenseBatch(NamedTuple):
    """The operands of `ops.prefill_attention`."""

    q: Tensor
    k: Tensor
    v: Tensor
    query_starts: Tensor
    key_starts: Tensor
    first_positions: Tensor | None
    sinks: Tensor | None
    scale: float
    window: int
    softcap: float


Fill = Callable[[Tensor, Tensor, DenseBatch], None]  # Fills the output and the log-sum-exp.


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("token_stride", c_int64), ("head_stride", c_int64))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("output", Output),
        ("output_token_stride", c_int64),
        ("logsumexp", c_void_p),
        ("queries", _Heads),
        *pointers("query_starts", "key_starts", "first_positions"),
        *((name, c_int) for name in ("sequences", "key_tokens", "row_tiles", "section_heads")),
        ("tiles", c_int),
        ("window", c_int),
        ("scale", c_float),
        ("softcap", c_float),
    )


class _Sm80Arguments(ctypes.Structure):
    _fields_ = (("batch", _Batch), ("keys", _Heads), ("values", _Heads))


class _Sm90Arguments(ctypes.Structure):
    _fields_ = (
        ("keys", tensor_map.TensorMap),
        ("values", tensor_map.TensorMap),
        ("batch", _Batch),
        ("counter", c_uint32),
        ("padding", c_uint32 * 15),  # The maps' alignment makes the size a multiple of 64.
    )


_BATCH_FIELDS = (
    "batch.output.data",
    "batch.logsumexp",
    "batch.queries.data",
    "batch.query_starts",
    "batch.key_starts",
    "batch.first_positions",
    "batch.output.sinks",
)


def _batch_addresses(out: Tensor, logsumexp: Tensor, batch: DenseBatch) -> list[int]:
    starts = batch.query_starts, batch.key_starts, batch.first_positions
    return [address_of(each) for each in (out, logsumexp, batch.q, *starts, batch.sinks)]


def kernel_spec(gpu: Gpu, head_size: int, dtype: torch.dtype, *, softcap: bool) -> KernelSpec:
    order = ATTENTION_ORDERS[head_size]
    macros = order_macros(order) | {"FP16": dtype == torch.float16, "SOFTCAP": softcap}
    query_bytes = _QUERY_ROWS * (2 * head_size + 16)
    step_bytes = 2 * order.step_tokens * (head_size + min(head_size, _VALUE_COLUMNS))
    if gpu.arch != HOPPER:
        macros["STAGES"] = _SM80_STAGES
        shared_bytes = max(query_bytes, _SM80_STAGES * step_bytes) + _OTHER_BYTES
        return KernelSpec("sm80_prefill_attention", tuple(macros.items()), 256, shared_bytes)
    macros |= {"STAGES": _SM90_STAGES, "COUNTERS": _COUNTERS}
    stage_bytes = step_bytes + 2 * order.step_tokens * _BOX_COLUMNS
    shared_bytes = _SM90_STAGES * stage_bytes + query_bytes + _OTHER_BYTES
    return KernelSpec(
        "sm90_prefill_attention", tuple(macros.items()), 384, shared_bytes, arch_specific=True
    )


def _heads(x: Tensor) -> _Heads:
    return _Heads(None, x.stride(0), x.stride(1))


def _section_heads(k: Tensor, sequences: int) -> int:
    """It goes by the mean length, since the lengths are known only on the device."""
    tokens, kv_heads, head_size = k.shape
    head_bytes = 2 * k.itemsize * head_size * tokens // sequences
    divisors = [count for count in range(1, kv_heads + 1) if kv_heads % count == 0]
    return max((count for count in divisors if count * head_bytes <= _SECTION_BYTES), default=1)


def _batch_struct(out: Tensor, batch: DenseBatch) -> _Batch:
    tokens, query_heads, head_size = batch.q.shape
    key_tokens, kv_heads, _ = batch.k.shape
    group = query_heads // kv_heads
    sequences = len(batch.query_starts) - 1
    row_tiles = tokens * group // _QUERY_ROWS + sequences
    has_fp32_sinks = batch.sinks is not None and batch.sinks.dtype == torch.float32
    return _Batch(
        output=Output(None, None, has_fp32_sinks, tokens, query_heads, group),
        output_token_stride=out.stride(0),
        queries=_heads(batch.q),
        sequences=sequences,
        key_tokens=key_tokens,
        row_tiles=row_tiles,
        section_heads=_section_heads(batch.k, sequences),
        tiles=row_tiles * kv_heads * max(head_size // _VALUE_COLUMNS, 1),
        window=batch.window,
        scale=batch.scale,
        softcap=batch.softcap,
    )


def _prepare_sm80(device: int, spec: KernelSpec, out: Tensor, example: DenseBatch) -> Fill:
    arguments = _Sm80Arguments(_batch_struct(out, example), _heads(example.k), _heads(example.v))
    grid = arguments.batch.tiles, 1
    run = launch.prepare(spec, device, grid, arguments, *_BATCH_FIELDS, "keys.data", "values.data")

    def fill(out: Tensor, logsumexp: Tensor, batch: DenseBatch) -> None:
        run(*_batch_addresses(out, logsumexp, batch), batch.k.data_ptr(), batch.v.data_ptr())

    return fill


def _prepare_sm90(device: int, spec: KernelSpec, out: Tensor, example: DenseBatch) -> Fill:
    arguments = _Sm90Arguments(batch=_batch_struct(out, example))
    grid = min(arguments.batch.tiles, devices.gpu(device).multiprocessors), 1
    step_tokens = ATTENTION_ORDERS[example.q.shape[2]].step_tokens
    keys = tensor_map.encoder(device, example.k.transpose(0, 1), step_tokens)
    values = tensor_map.encoder(device, example.v.transpose(0, 1), step_tokens)
    fields = *_BATCH_FIELDS, "counter"
    run = launch.prepare(spec, device, grid, arguments, *fields, keys=keys, values=values)

    def fill(out: Tensor, logsumexp: Tensor, batch: DenseBatch) -> None:
        addresses = _batch_addresses(out, logsumexp, batch)
        run(*addresses, _counters.take(1), batch.k.data_ptr(), batch.v.data_ptr())

    return fill


def prepare(device: int, out: Tensor, example: DenseBatch) -> Fill:
    gpu = devices.gpu(device)
    head_size = example.q.shape[2]
    if gpu.arch < MIN_ATTENTION_ARCH:
        raise RouteError(f"Prefill attention needs sm_80 or later, not sm_{gpu.arch}.")
    if head_size not in ATTENTION_ORDERS:
        raise ValueError(f"On a GPU, the head size must be 64, 128 or 256, not {head_size}.")
    spec = kernel_spec(gpu, head_size, example.q.dtype, softcap=example.softcap > 0)
    if gpu.arch == HOPPER:
        return _prepare_sm90(device, spec, out, example)
    return _prepare_sm80(device, spec, out, example)
