"""The q and k norms, RoPE and the cache write, as one dependent launch.

Like the ops of kv_cache.py, it is not for torch.compile to trace.
"""

import torch
from torch import Tensor

from kernel_routes.cuda import device as devices
from kernel_routes.formats.kv_cache import KVCache, check_aligned
from kernel_routes.kernels.attention import rope_kv_write as kernel
from kernel_routes.kernels.attention.rope_kv_write import HeadNorms, Rotary
from kernel_routes.ops import library
from kernel_routes.ops.kv_cache import check_heads, check_indices, check_write

__all__ = ["HeadNorms", "Rotary", "check_rotary", "plan", "rope_and_write_kv_cache"]

_ROTARY_STEP = 16  # Each half of what turns is whole chunks of 8.


def check_rotary(rotary: Rotary, head_size: int, device: torch.device) -> None:
    table = rotary.table
    if table.dtype not in (torch.bfloat16, torch.float32):
        raise TypeError(f"RoPE's table must be bfloat16 or float32, not {table.dtype}.")
    if table.ndim != 2 or table.numel() == 0 or not table.is_contiguous() or table.device != device:
        raise ValueError(f"RoPE's table must be a contiguous matrix on {device}.")
    if table.shape[1] % _ROTARY_STEP or table.shape[1] > head_size:
        raise ValueError(
            f"RoPE must turn a multiple of {_ROTARY_STEP} of a head's {head_size} values, "
            f"not {table.shape[1]}."
        )
    check_aligned("RoPE's table", table)
    if rotary.norms is None:
        return
    for weight in (rotary.norms.query_weight, rotary.norms.key_weight):
        if weight.dtype != torch.bfloat16:
            raise TypeError(f"A norm's weight must be bfloat16, not {weight.dtype}.")
        if weight.shape != (head_size,) or weight.device != device:
            raise ValueError(
                f"A norm's weight must be [{head_size}] on {device}, "
                f"not {list(weight.shape)} on {weight.device}."
            )
        check_aligned("a norm's weight", weight)


def plan(
    cache: KVCache,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slot_mapping: Tensor,
    positions: Tensor,
    rotary: Rotary,
    padding_slot: int,
) -> library.Run:
    """Checks the operands. The result takes any of these layouts, but no padding slot."""
    if cache.dtype != torch.bfloat16:
        raise TypeError(f"RoPE is fused only with a bfloat16 cache, not one of {cache.dtype}.")
    check_write(cache, k, v, slot_mapping)
    tokens = len(slot_mapping)
    query_heads = q.shape[1] if q.ndim > 1 else 1
    check_heads("q", q, (tokens, query_heads, cache.head_size), k.device)
    check_indices("positions", positions, torch.int64, k.device)
    if len(positions) != tokens:
        raise ValueError(f"There are {len(positions)} positions for {tokens} tokens.")
    check_rotary(rotary, cache.head_size, k.device)
    if tokens == 0:
        return lambda *_: None
    return kernel.prepare(devices.index_of(k), cache, q, k, v, rotary, padding_slot)


def rope_and_write_kv_cache(
    cache: KVCache,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slot_mapping: Tensor,
    positions: Tensor,
    rotary: Rotary,
    padding_slot: int = -1,
) -> None:
    """Normalizes and rotates q and k in place, and writes k and v as `write_kv_cache` does.

    All three are [tokens, heads, head size], and must not overlap. The bits are those of
    `rms_norm` and then `rope`. A position outside the table turns its values into NaNs.
    """
    arguments = cache, q, k, v, slot_mapping, positions, rotary
    operands = cache.tensors[0], *arguments, rotary.table, rotary.interleaved, *(rotary.norms or ())
    owner = rope_and_write_kv_cache, padding_slot
    run = library.find_plan(owner, operands, plan, (*arguments, padding_slot), is_eager=False)
    assert run is not None
    run(*arguments)
