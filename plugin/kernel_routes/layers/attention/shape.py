"""One rank's share of an attention layer, and whether the plugin's attention can serve it."""

from typing import NamedTuple

import torch

from kernel_routes.formats.kv_cache import HEAD_SIZES


class AttentionShape(NamedTuple):
    """All that decides which kernels a layer takes."""

    query_heads: int
    kv_heads: int
    head_size: int
    page_size: int
    window: int | None = None
    max_query_length: int = 1  # In decode. It is more than 1 under speculation.


def unsupported_reason(
    dtype: torch.dtype,
    head_size: int,
    value_head_size: int,
    *,
    is_mla: bool = False,
    is_packed: bool = True,
) -> str | None:
    if is_mla:
        return "it uses MLA, whose cache holds latents and not keys and values"
    name = str(dtype).removeprefix("torch.")
    if is_packed and dtype != torch.bfloat16:
        return f"its KV cache is in {name}, and only bfloat16 is packed"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"its KV cache is in {name}, and only bfloat16 and float16 are served"
    if head_size != value_head_size:
        return f"its keys have head size {head_size}, and its values {value_head_size}"
    if head_size not in HEAD_SIZES:
        done = "packed" if is_packed else "served"
        return f"its head size is {head_size}, and only 64, 128 and 256 are {done}"
    return None
