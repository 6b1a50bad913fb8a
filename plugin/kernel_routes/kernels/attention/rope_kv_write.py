"""csrc/attention/rope_kv_write.cu, and the same bits on the CPU."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_uint32
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_routes.cuda import launch
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.formats.kv_cache import KVCache, PackedKVCache
from kernel_routes.kernels.attention import rope
from kernel_routes.kernels.formats import kv_write
from kernel_routes.kernels.norm import rms_norm
from kernel_routes.kernels.operands import pointers
from kernel_routes.tiles import ceil_div

# Attention that starts while the QKV GEMM still runs saves a layer about 1 us at these batches.
# At others it costs up to 6 us.
_EARLY_START_TOKENS = range(4, 17)
_FIELDS = (
    *kv_write.DESTINATION_FIELDS,
    *("queries.data", "keys.data", "values.data", "positions", "table"),
    *("query_weight", "key_weight"),
)


class HeadNorms(NamedTuple):
    """An RMSNorm of each head of q, and one of each head of k."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    zero_centered: bool = False


class Rotary(NamedTuple):
    """What a layer does to q and k before it attends."""

    table: Tensor  # [positions, rotary size]: cosines, then sines. The rest of a head is kept.
    interleaved: bool = False  # Whether neighbours turn together, and not the two halves.
    norms: HeadNorms | None = None


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("destination", kv_write.Destination),
        *((name, kv_write.Heads) for name in ("queries", "keys", "values")),
        *pointers("positions", "table", "query_weight", "key_weight"),
        *((name, c_uint32) for name in ("table_rows", "rotary_size", "tokens", "query_heads")),
        ("key_blocks", c_uint32),
        ("lets_next_start_early", c_uint32),
        ("eps", c_float),
        ("weight_offset", c_float),
    )


def kernel_spec(
    head_size: int,
    *,
    packed: bool = True,
    norms: bool = True,
    interleaved: bool = False,
    fp32_table: bool = False,
) -> KernelSpec:
    macros = (
        *kv_write.kernel_spec(head_size, packed=packed).macros,
        ("NORMS", norms),
        ("INTERLEAVED", interleaved),
        ("FP32_TABLE", fp32_table),
    )
    return KernelSpec("rope_kv_write", macros, kv_write.THREADS, 0)


def spec_for(head_size: int, rotary: Rotary, *, packed: bool = True) -> KernelSpec:
    return kernel_spec(
        head_size,
        packed=packed,
        norms=rotary.norms is not None,
        interleaved=rotary.interleaved,
        fp32_table=rotary.table.dtype == torch.float32,
    )


def _normalize_on_cpu(x: Tensor, weight: Tensor, norms: HeadNorms) -> None:
    normed = x.new_empty(x.shape)
    rms_norm.fill_on_cpu([normed], x, weight, norms.eps, None, norms.zero_centered)
    x.copy_(normed)


def _halves(x: Tensor, rotary: Rotary) -> Tensor:
    """A view of what turns, as [tokens, heads, 2, angles]."""
    turning = x[..., : rotary.table.shape[1]]
    if rotary.interleaved:
        return torch.unflatten(turning, 2, (-1, 2)).transpose(2, 3)
    return torch.unflatten(turning, 2, (2, -1))


@torch.no_grad()
def rotate_on_cpu(q: Tensor, k: Tensor, positions: Tensor, rotary: Rotary) -> None:
    if rotary.norms is not None:
        _normalize_on_cpu(q, rotary.norms.query_weight, rotary.norms)
        _normalize_on_cpu(k, rotary.norms.key_weight, rotary.norms)
    views = [_halves(x, rotary) for x in (q, k)]
    q_rows, k_rows = (view.flatten(1) for view in views)
    outs = [rows.new_empty(rows.shape) for rows in (q_rows, k_rows)]
    rope.fill_on_cpu(outs, q_rows, k_rows, positions, rotary.table, rotary.table.shape[1], 1.0)
    for view, out in zip(views, outs, strict=True):
        view.copy_(out.view(view.shape))


def _prepare_on_cpu(cache: KVCache, k: Tensor, v: Tensor, padding_slot: int) -> Callable[..., None]:
    write = kv_write.prepare(None, cache, k, v, padding_slot)

    def rotate_and_write(
        cache: KVCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        slot_mapping: Tensor,
        positions: Tensor,
        rotary: Rotary,
    ) -> None:
        rotate_on_cpu(q, k, positions, rotary)
        write(cache, k, v, slot_mapping, padding_slot)

    return rotate_and_write


def prepare(
    device: int | None,
    cache: KVCache,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotary: Rotary,
    padding_slot: int,
) -> Callable[..., None]:
    """The result takes the arguments of `rope_and_write_kv_cache`, but for the padding slot."""
    if device is None:
        return _prepare_on_cpu(cache, k, v, padding_slot)
    tokens, query_heads, head_size = q.shape
    key_blocks = kv_write.blocks_for(tokens * k.shape[1], head_size)
    query_blocks = kv_write.blocks_for(tokens * ceil_div(query_heads, 2), head_size)
    arguments = _Arguments(
        kv_write.destination(cache, padding_slot),
        *map(kv_write.heads, (q, k, v)),
        table_rows=rotary.table.shape[0],
        rotary_size=rotary.table.shape[1],
        tokens=tokens,
        query_heads=query_heads,
        key_blocks=key_blocks,
        lets_next_start_early=tokens in _EARLY_START_TOKENS,
    )
    if rotary.norms is not None:
        arguments.eps = rotary.norms.eps
        arguments.weight_offset = rms_norm.weight_offset(rotary.norms.zero_centered)
    spec = spec_for(head_size, rotary, packed=isinstance(cache, PackedKVCache))
    run = launch.prepare(spec, device, (key_blocks + query_blocks, 1), arguments, *_FIELDS)

    def rotate_and_write(
        cache: KVCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        slot_mapping: Tensor,
        positions: Tensor,
        rotary: Rotary,
    ) -> None:
        tensors = [q, k, v, positions, rotary.table]
        if rotary.norms is not None:
            tensors += rotary.norms.query_weight, rotary.norms.key_weight
        run(*kv_write.destination_addresses(cache, slot_mapping), *map(Tensor.data_ptr, tensors))

    return rotate_and_write
