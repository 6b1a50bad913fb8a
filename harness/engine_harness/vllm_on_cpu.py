"""Lets vLLM's published (CUDA) wheel run on the CPU, by standing in for its C++ CPU ops."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine_harness import probes, vllm_experts_on_cpu
from kernel_routes.engines.hooks import Hook, install_on_import


def _write_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any
) -> None:
    """The caches are [blocks, heads, tokens in a block, head size]. Padding has slot -1."""
    real = (slots >= 0).nonzero().flatten()
    block_size = keys.shape[2]
    for cache, new in ((keys, key), (values, value)):
        cache[slots[real] // block_size, :, slots[real] % block_size] = new[real]


def _attention(**call: Any) -> None:
    extras = (call["softcap"], call["alibi_slopes"] is not None, call["s_aux"] is not None)
    if not call["causal"] or call["sliding_window"] != -1 or any(extras):
        raise NotImplementedError("The CPU stand-in does plain causal attention only.")
    starts = call["query_start_loc"].tolist()
    for request, length in enumerate(call["seq_lens"].tolist()):
        rows = slice(starts[request], starts[request + 1])
        if rows.start == rows.stop:
            continue
        positions = torch.arange(length)
        block_size = call["key_cache"].shape[2]
        blocks = call["block_table"][request, positions // block_size].long()
        query = call["query"][rows]
        key, value = (
            call[name][blocks, :, positions % block_size] for name in ("key_cache", "value_cache")
        )
        call["output"][rows] = torch.nn.functional.scaled_dot_product_attention(
            *(tensor.transpose(0, 1) for tensor in (query, key, value)),
            attn_mask=positions <= positions[-len(query) :, None],
            scale=call["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


def _map_slots(
    starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int
) -> None:
    requests = torch.repeat_interleave(starts.diff())
    positions = positions[: len(requests)]
    blocks = block_table[requests, positions // block_size]
    slots[: len(requests)] = blocks * block_size + positions % block_size


def _zero_in_warm_up(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With no metadata vLLM leaves the output unwritten, and NaNs crash Triton's interpreter."""

    @functools.wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        call = inspect.signature(forward).bind(*args, **kwargs).arguments
        return call["output"].zero_() if call["attn_metadata"] is None else forward(*args, **kwargs)

    return wrapped


def _compile_as_on_a_gpu() -> None:
    """The CPU platform's own mode never loads the compile cache, which would hide a stale one."""
    from vllm.compilation.passes import pass_manager
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_but_keep_mode(config: Any) -> None:
        compilation = config.compilation_config
        mode = compilation.mode
        update(config)
        compilation.mode = mode
        compilation.compile_sizes = []

    CpuPlatform.check_and_update_config = staticmethod(update_but_keep_mode)
    FixFunctionalizationPass.__call__ = lambda *_: None  # It names ops that only CUDA has.
    pass_manager.AllReduceFusionPass = pass_manager.NoOpEliminationPass  # So does this one.


def _fuse_as_on_a_gpu(init: Callable[..., None], attention: Any, *args: Any, **kwargs: Any) -> None:
    init(attention, *args, **kwargs)
    attention.use_fused_qk_norm_rope_gate = attention.supports_fused_qk_norm_rope_gate


def _qwen3_5_as_on_a_gpu() -> None:
    """vLLM has other classes for it there. Triton's interpreter runs their attention layers."""
    from vllm import ModelRegistry

    for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"):
        ModelRegistry.register_model(name, f"vllm.models.qwen3_5.nvidia.model:{name}")
    attention = "vllm.model_executor.models.qwen3_next:Qwen3NextAttention.__init__"
    install_on_import(Hook(attention, _fuse_as_on_a_gpu), required=True)


def _with_checkpoints(init: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    init(layer, *args, **kwargs)
    if layer.cache_config.enable_prefix_caching:
        layer._checkpoint_alignment = 16


def _delta_nets_as_on_a_gpu() -> None:
    """With plain convolution weights, and states that are saved in the middle of a prefill.

    The invariant mode may be on, so that it is these layers that would make it refuse.
    """
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    CPUAttentionBackend.supports_batch_invariance = staticmethod(lambda: True)
    torch.cpu._is_avx512_bf16_supported = lambda: False
    module = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
    hook = Hook(f"{module}:QwenGatedDeltaNetAttention.__init__", _with_checkpoints)
    install_on_import(hook, required=True)


def platform() -> str | None:
    """Older releases choose by how the wheel was built, whatever the variable says."""
    is_cpu = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    return "vllm.platforms.cpu.CpuPlatform" if is_cpu else None


def register() -> None:
    probes.register("vllm")
    if platform() is None:
        return
    from vllm.v1.attention.backends import cpu_attn

    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.cpu._is_amx_tile_supported = lambda: False  # Or vLLM would call its C++ GEMMs.
    if os.environ.get("HARNESS_DELTA_NETS"):
        _delta_nets_as_on_a_gpu()
    # Older releases need two more. They only look the activation up, and run torch's.
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    torch.ops._C.silu_and_mul = None
    cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    cpu_attn.ops.cpu_attn_reshape_and_cache = _write_cache
    cpu_attn.ops.cpu_attention_with_kv_cache = _attention
    backend = cpu_attn.CPUAttentionBackendImpl
    backend.forward = _zero_in_warm_up(backend.forward)
    vllm_experts_on_cpu.register()
    if os.environ.get("HARNESS_GPU_COMPILE_MODE"):
        _compile_as_on_a_gpu()
    if os.environ.get("HARNESS_GPU_QWEN3_5"):
        _qwen3_5_as_on_a_gpu()
