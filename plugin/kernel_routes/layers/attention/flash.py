"""Attention on a GPU: each engine's own FlashAttention 3, which the trainer's forward calls too.

With one split, a query meets its keys in the same blocks whatever else is in the batch.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from kernel_routes.errors import RouteError
from kernel_routes.tiles import HOPPER

_HEAD_SIZE = 128
_MODULES = {
    "vllm": "vllm.vllm_flash_attn",
    "sglang": "sglang.kernels.ops.attention.flash_attention_v3",
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "vllm": {"causal": True, "num_splits": 1, "fa_version": 3},
    "sglang": {"causal": True, "num_splits": 1},
}
_SELF_TEST_TOKENS = 512
_SELF_TEST_CHUNKS = ((0, 101), (101, 400), (400, 401), (511, 512))


def unsupported_reason(arch: str, head_size: int) -> str | None:
    if arch == "cpu":
        return None
    if arch != f"sm_{HOPPER}":
        return f"attention is matched by FlashAttention 3, which needs sm_{HOPPER}, not {arch}"
    if head_size != _HEAD_SIZE:
        return (
            f"its head size is {head_size}, and only at {_HEAD_SIZE} does FlashAttention 3 give "
            "decode the bits of prefill"
        )
    return None


def kernels_of(engine: str) -> Any:
    try:
        return importlib.import_module(_MODULES[engine])
    except ImportError as error:
        raise RouteError(
            f"On a GPU, attention is {engine}'s own kernel, so the server's release of {engine} "
            f"must be installed here too: {error}"
        ) from error


def attend(
    engine: str, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float
) -> Tensor:
    """Whole sequences, end to end in [tokens, heads, head size]. `starts` ends with the total."""
    lengths = {"max_seqlen_q": longest, "max_seqlen_k": longest}
    out: Tensor = kernels_of(engine).flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q=starts,
        cu_seqlens_k=starts,
        softmax_scale=scale,
        **lengths,
        **_SETTINGS[engine],
    )
    return out


def _from_cache(engine: str, q: Tensor, k: Tensor, v: Tensor, length: int, scale: float) -> Tensor:
    """Calls the kernel as the engine's backend does, for the last queries of a sequence."""
    kernels = kernels_of(engine)
    page_size = 16 if engine == "vllm" else 1
    k = k.unflatten(0, (-1, page_size))
    v = v.unflatten(0, (-1, page_size))
    pages = q.new_tensor([list(range(len(k)))], dtype=torch.int32)
    starts = q.new_tensor([0, len(q)], dtype=torch.int32)
    lengths = q.new_tensor([length], dtype=torch.int32)
    common = _SETTINGS[engine] | {
        "cu_seqlens_q": starts,
        "max_seqlen_q": len(q),
        "softmax_scale": scale,
    }
    if engine == "vllm":
        kernel = kernels.flash_attn_varlen_func
        paged = {"max_seqlen_k": length, "seqused_k": lengths, "block_table": pages}
    else:
        kernel = kernels.flash_attn_with_kvcache
        paged = {"cache_seqlens": lengths, "page_table": pages}
    out: Tensor = kernel(q, k, v, **paged, **common)
    return out


def require_one_order(engine: str, heads: int, kv_heads: int, like: Tensor) -> None:
    """A self-test at start-up, since no engine promises that decode has the trainer's bits."""
    generator = torch.Generator("cpu").manual_seed(0)

    def random_heads(count: int) -> Tensor:
        shape = (_SELF_TEST_TOKENS, count, _HEAD_SIZE)
        return torch.randn(shape, generator=generator, device="cpu").to(like)

    q = random_heads(heads)
    k = random_heads(kv_heads)
    v = random_heads(kv_heads)
    scale = _HEAD_SIZE**-0.5
    starts = q.new_tensor([0, len(q)], dtype=torch.int32)
    whole = attend(engine, q, k, v, starts, len(q), scale)
    for start, end in _SELF_TEST_CHUNKS:
        if not torch.equal(_from_cache(engine, q[start:end], k, v, end, scale), whole[start:end]):
            raise RouteError(
                f"This release's FlashAttention 3 gives tokens {start} to {end - 1} other bits "
                "from the KV cache than in a whole sequence."
            )
