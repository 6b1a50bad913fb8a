"""SGLang's own FlashAttention, as the dense kernel for long queries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernel_routes.layers.attention.prefill import DenseKernel, Piece, Softmax, in_decode_order
from kernel_routes.layers.attention.shape import AttentionShape

_SELF_TEST_QUERIES = 40
_SELF_TEST_KEYS = 300
_SELF_TEST_TOLERANCE = 2**-5


def _load(device: torch.device) -> Callable[..., Any]:
    major, _ = torch.cuda.get_device_capability(device)
    if major <= 9:
        from sglang.kernels.ops.attention import flash_attention_v3 as kernels
    elif major == 12:
        from sglang.kernels.ops.attention import flash_attention_v4_sm120 as kernels
    else:
        from sglang.kernels.ops.attention import flash_attention_v4 as kernels
    kernel: Callable[..., Any] = kernels.flash_attn_varlen_func
    # Zero lets it split the keys, which a few queries on a long prefix need.
    return partial(kernel, causal=True, num_splits=0 if major <= 9 else 1)


def _attend(
    kernel: Callable[..., Any],
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    piece: Piece,
    softmax: Softmax,
) -> None:
    kernel(
        q,
        keys,
        values,
        piece.query_starts,
        piece.key_starts,
        max_seqlen_q=piece.max_query_length,
        max_seqlen_k=piece.max_key_count,
        softmax_scale=softmax.scale,
        window_size=(-1, -1) if softmax.window is None else (softmax.window - 1, 0),
        softcap=softmax.softcap,
        sinks=None if softmax.sinks is None else softmax.sinks.to(q.dtype),
        out=out,
    )


def dense_kernel(device: torch.device) -> DenseKernel:
    return in_decode_order if device.type == "cpu" else partial(_attend, _load(device))


def _self_test_output(
    device: torch.device, shape: AttentionShape, softcap: float, has_sinks: bool
) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device="cpu").to(device, torch.bfloat16)

    q = random(_SELF_TEST_QUERIES, shape.query_heads, shape.head_size)
    keys, values = random(2, _SELF_TEST_KEYS, shape.kv_heads, shape.head_size)
    sinks = 4 + random(shape.query_heads) if has_sinks else None
    softmax = Softmax(shape.head_size**-0.5, shape.window, softcap, sinks)
    key_starts = q.new_tensor([0, len(keys)], dtype=torch.int32)
    piece = Piece(
        tokens=slice(len(q)),
        query_starts=key_starts.new_tensor([0, len(q)]),
        key_starts=key_starts,
        max_query_length=len(q),
        max_key_count=len(keys),
        key_count=len(keys),
        lengths=key_starts[1:],
        block_table=key_starts[None, :0],
        has_prefix=True,
    )
    out = torch.zeros_like(q)
    dense_kernel(device)(q, keys, values, out, piece, softmax)
    return out.float().cpu()


def unsupported_reason(
    device: torch.device, shape: AttentionShape, softcap: float, *, has_sinks: bool
) -> str | None:
    """Tries the kernel, since what it has differs by GPU, and it is not every GPU's default."""
    try:
        found = _self_test_output(device, shape, softcap, has_sinks)
    except (ImportError, AssertionError, RuntimeError, ValueError) as error:
        return f"SGLang's FlashAttention, which prefill needs, does not run on it here: {error}"
    expected = _self_test_output(torch.device("cpu"), shape, softcap, has_sinks)
    if not torch.allclose(found, expected, rtol=0, atol=_SELF_TEST_TOLERANCE):
        return "SGLang's FlashAttention, which prefill needs, gives wrong results for it here"
    return None
