"""What a packed cache needs of vLLM's model runner: room for overflow, and whole copies."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernel_routes.engines.hooks import Hook
from kernel_routes.layers.attention.paged import PagedAttention

Original = Callable[..., Any]
# By the id of vLLM's table of layers, which a draft's copy of the config shares.
_attached: "weakref.WeakValueDictionary[int, PagedAttention]" = weakref.WeakValueDictionary()


def register(config: Any, attention: PagedAttention) -> None:
    _attached[id(config.compilation_config.static_forward_context)] = attention


def attention_of(config: Any) -> PagedAttention | None:
    return _attached.get(id(config.compilation_config.static_forward_context))


def _replay(original: Original, manager: Any, desc: Any) -> Any:
    attention = attention_of(manager.vllm_config)
    if attention is None:
        return original(manager, desc)
    passes = max(1, manager.vllm_config.num_speculative_tokens)  # A draft's share one graph.
    with attention.replaying(passes * desc.num_tokens):
        return original(manager, desc)


def _scheduled_blocks(scheduler_output: Any, group: int) -> Iterator[int]:
    for request in scheduler_output.scheduled_new_reqs:
        yield from request.block_ids[group]
    for block_ids in scheduler_output.scheduled_cached_reqs.new_block_ids:
        if block_ids is not None:
            yield from block_ids[group]


def _update_requests(original: Original, runner: Any, scheduler_output: Any) -> None:
    """On a partial prefix hit vLLM copies a block's bytes, which would share its pool entries."""
    original(runner, scheduler_output)
    attention = attention_of(runner.vllm_config)
    if attention is None or not attention.is_packed or not scheduler_output.kv_cache_block_copies:
        return
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        # The same memory holds other groups' blocks, which may be recurrent states.
        own_blocks = set(_scheduled_blocks(scheduler_output, number))
        pairs = [pair for pair in scheduler_output.kv_cache_block_copies if pair[1] in own_blocks]
        layers = [attention.layers[name] for name in group.layer_names if name in attention.layers]
        if pairs and layers:
            sources, destinations = torch.tensor(pairs).T.contiguous().to(runner.device)
            for layer in layers:
                layer.copy_pages(sources, destinations)


def _in_one_runner(target: str, wrapper: Original, parameter: str) -> Hook:
    return Hook(
        f"vllm.v1.worker.{target}", wrapper, (parameter,), optional=True, is_imported_late=True
    )


HOOKS = (
    _in_one_runner("gpu.cudagraph_utils:CudaGraphManager.run_fullgraph", _replay, "desc"),
    _in_one_runner(
        "gpu.model_runner:GPUModelRunner.update_requests", _update_requests, "scheduler_output"
    ),
    _in_one_runner(
        "cpu.standalone_model_runner:StandaloneCPUModelRunner.update_requests",
        _update_requests,
        "scheduler_output",
    ),
)
