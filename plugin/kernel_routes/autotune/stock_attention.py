"""The stock kernels for decode attention on a plain paged cache, each with its schedule made ahead.

Each function returns a call that takes the number of the layer to read.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kernel_routes.cuda.device import real_gpu
from kernel_routes.errors import RouteError
from kernel_routes.tiles import HOPPER

Attend = Callable[[int], Tensor]
_FLASHINFER_WORKSPACE_BYTES = 128 << 20
_TENSORRT_ARCHS = range(100, 110)


class DecodeStep(NamedTuple):
    """One query token for each of some sequences of one length."""

    q: Tensor  # [sequences, query heads, head size]
    keys: Tensor  # [layers, pages, page size, KV heads, head size]
    values: Tensor
    block_table: Tensor  # [sequences, pages]
    length: int

    def lengths(self) -> Tensor:
        return self.block_table.new_full((len(self.q),), self.length)

    def query_starts(self) -> Tensor:
        return torch.arange(len(self.q) + 1, dtype=torch.int32, device=self.q.device)


def by_torch(step: DecodeStep) -> Attend:
    """It has no pages, so it reads a dense copy."""

    def dense(cache: Tensor) -> Tensor:
        tokens = cache[:, step.block_table].flatten(2, 3)[:, :, : step.length]
        return tokens.transpose(2, 3).contiguous()

    keys, values = dense(step.keys), dense(step.values)
    q = step.q[:, :, None]
    return lambda i: scaled_dot_product_attention(q, keys[i], values[i], enable_gqa=True)[:, :, 0]


def vllm_flash(step: DecodeStep) -> Attend:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    sequences, query_heads, head_size = step.q.shape
    page_size, kv_heads = step.keys.shape[2:4]
    lengths, query_starts = step.lengths(), step.query_starts()
    version = 3 if real_gpu(step.q.get_device()).arch == HOPPER else 2
    schedule = None
    if version == 3:
        schedule = get_scheduler_metadata(
            sequences,
            1,
            step.length,
            query_heads,
            kv_heads,
            head_size,
            lengths,
            cu_seqlens_q=query_starts,
            page_size=page_size,
            causal=True,
        )
    return lambda i: flash_attn_varlen_func(
        step.q,
        step.keys[i],
        step.values[i],
        max_seqlen_q=1,
        cu_seqlens_q=query_starts,
        max_seqlen_k=step.length,
        seqused_k=lengths,
        causal=True,
        block_table=step.block_table,
        scheduler_metadata=schedule,
        fa_version=version,
    )


def sglang_flash(step: DecodeStep) -> Attend:
    """This one has no schedule to make ahead."""
    from sglang.kernels.ops.attention.flash_attention_v3 import flash_attn_with_kvcache

    lengths, query_starts = step.lengths(), step.query_starts()
    return lambda i: flash_attn_with_kvcache(
        step.q,
        step.keys[i],
        step.values[i],
        cache_seqlens=lengths,
        page_table=step.block_table,
        cu_seqlens_q=query_starts,
        max_seqlen_q=1,
        causal=True,
    )


def flashinfer(step: DecodeStep) -> Attend:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    sequences, query_heads, head_size = step.q.shape
    page_size, kv_heads = step.keys.shape[2:4]
    workspace = step.q.new_zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    has_large_groups = query_heads // kv_heads >= 4  # SGLang's rule.
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=has_large_groups)
    in_last_page = step.block_table.new_full((sequences,), (step.length - 1) % page_size + 1)
    wrapper.plan(
        step.query_starts() * step.block_table.shape[1],
        step.block_table.flatten(),
        in_last_page,
        query_heads,
        kv_heads,
        head_size,
        page_size,
        q_data_type=step.q.dtype,
        kv_data_type=step.keys.dtype,
    )
    return lambda i: wrapper.run(step.q, (step.keys[i], step.values[i]))


def in_a_server(engine: str, step: DecodeStep) -> Attend:
    """The kernel of the backend that the engine picks for this GPU."""
    if not step.q.is_cuda:
        return by_torch(step)
    arch = real_gpu(step.q.get_device()).arch
    if arch in _TENSORRT_ARCHS:
        raise RouteError(
            f"on sm_{arch} the engine's attention is TensorRT-LLM's, which start-up does not time; "
            "name the route to use it"
        )
    if engine == "vllm":
        return vllm_flash(step)
    return sglang_flash(step) if arch == HOPPER else flashinfer(step)


def installed(step: DecodeStep) -> dict[str, Attend]:
    """By name: the engines' FlashAttention, or torch's attention where neither has one."""
    kernels = {"vLLM's FlashAttention": vllm_flash, "SGLang's FlashAttention": sglang_flash}
    found = {}
    for name, prepare in kernels.items():
        # SGLang loads its kernel, or finds that this GPU has none, in the first call.
        with contextlib.suppress(ImportError, NotImplementedError):
            attend = prepare(step)
            attend(0)
            found[name] = attend
    return found or {"torch's SDPA": by_torch(step)}
