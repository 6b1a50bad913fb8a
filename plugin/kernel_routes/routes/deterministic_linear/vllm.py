"""deterministic-linear in vLLM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes import envs, packages
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.attention import vllm_layers
from kernel_routes.layers.gdn import vllm as delta_nets
from kernel_routes.layers.linear import vllm as linear
from kernel_routes.layers.linear.layer import find
from kernel_routes.routes.deterministic_linear import model, outer_product, whole_mlp
from kernel_routes.routes.deterministic_linear.model import DeterministicLinear


def _row_forward(original: Callable[..., Any], module: Any, input_: Tensor) -> Any:
    """Skips the engine's own all-reduce, which would only add zeros."""
    layer = find(module)
    if layer is None or layer.transport is None or not module.reduce_results:
        return original(module, input_)
    ranks = layer.transport
    x = input_ if module.input_is_parallel else input_.chunk(ranks.size, -1)[ranks.rank]
    added_bias = None if module.skip_bias_add else module.bias
    returned_bias = module.bias if module.skip_bias_add else None
    out = layer.whole_output(x, added_bias)
    return (out, returned_bias) if module.return_bias else out


def _apply_head(
    original: Callable[..., Tensor],
    processor: Any,
    lm_head: Any,
    hidden_states: Tensor,
    embedding_bias: Tensor | None,
) -> Tensor | None:
    """FP32 logits bypass the head's method."""
    layer = find(lm_head) if processor.head_dtype == torch.float32 else None
    if layer:
        return layer.whole_output(hidden_states, embedding_bias, fp32=True)
    return original(processor, lm_head, hidden_states, embedding_bias)


_MODE = "vllm.model_executor.determinism.batch_invariant"
_MODE_IN_OLDER_RELEASES = f"{linear.LAYERS}.batch_invariant"
HOOKS = (
    *linear.HOOKS,
    *outer_product.hooks(_MODE if packages.source_of(_MODE) else _MODE_IN_OLDER_RELEASES),
    Hook(f"{linear.LAYERS}.linear:RowParallelLinear.forward", _row_forward, ("input_",)),
    Hook(
        f"{linear.LAYERS}.logits_processor:LogitsProcessor._apply_head",
        _apply_head,
        ("lm_head", "hidden_states", "embedding_bias"),
    ),
)


def check_settings(worker: Any) -> None:
    config = worker.vllm_config
    parallel = config.parallel_config
    passes = config.compilation_config.pass_config
    is_moe = config.model_config.is_moe
    is_sharded = parallel.tensor_parallel_size > 1
    lacks_mode = worker.device.type == "cuda" and not envs.vllm_invariant_mode()
    refused = {
        "DP attention": is_moe and parallel.data_parallel_size > 1,
        "sequence parallelism": getattr(passes, "enable_sp", False)
        or (is_moe and parallel.use_sequence_parallel_moe),
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        # In newer releases the invariant mode turns this off, unless it is asked for by name.
        "the fuse_allreduce_rms pass": is_sharded and passes.fuse_allreduce_rms,
    }
    missing_mode = f"{envs.VLLM_BATCH_INVARIANT.name}=1" if lacks_mode else None
    model.check_settings(parallel.tensor_parallel_size, missing_mode, refused)
    delta_nets.before_building(config)
    text_config = config.model_config.hf_text_config
    if whole_mlp.is_needed(text_config, parallel.tensor_parallel_size) and not config.lora_config:
        whole_mlp.in_vllm(text_config)


def choose_attention(loaded: LoadedModel) -> bool:
    """Takes attention over on a plain cache, unless packed-kv has it already."""
    from vllm.config import get_current_vllm_config

    config = get_current_vllm_config()
    if vllm_layers.are_taken_over(config, is_packed=True):
        return False
    if vllm_layers.unsupported_reason(config, loaded, is_packed=False):
        return False
    from kernel_routes.layers.attention import vllm_backend

    modules = vllm_layers.find(config)
    vllm_backend.take_over(modules.values(), is_packed=False)
    return bool(modules)


def _attach_attention(loaded: LoadedModel) -> str | None:
    """Returns why attention stays the engine's, if it does."""
    from vllm.config import get_current_vllm_config

    config = get_current_vllm_config()
    if loaded.attention:
        return None
    if not vllm_layers.are_taken_over(config, is_packed=False):
        return vllm_layers.unsupported_reason(config, loaded, is_packed=False)
    from kernel_routes.layers.attention import vllm_backend

    vllm_backend.attach(config, vllm_layers.find(config), loaded)
    return None


def attach(route: str, loaded: LoadedModel) -> DeterministicLinear:
    from vllm.model_executor.layers.linear import RowParallelLinear

    outer_product.require_exact(loaded.device)
    return DeterministicLinear(
        loaded,
        linear.find_layers(loaded),
        RowParallelLinear,
        linear.tp_transport(loaded),
        delta_nets.serve(loaded),
        _attach_attention(loaded),
    )
