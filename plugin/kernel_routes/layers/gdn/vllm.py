"""Serves vLLM's gated delta nets. The recurrence stays inside the op at which its graphs break."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from kernel_routes import envs
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.errors import RouteError
from kernel_routes.layers.gdn import layer
from kernel_routes.layers.gdn.layer import ServedDeltaNet
from kernel_routes.ops.gated_delta_net import DeltaNetStates


def before_building(config: Any) -> None:
    if layer.layout_of(config.model_config.hf_text_config) is None:
        return
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

    # vLLM asks before any route is attached. If a layer is declined, `serve` stops the server.
    GDNAttentionBackend.supports_batch_invariance = staticmethod(lambda: True)
    if config.cache_config.mamba_ssm_cache_dtype == "auto":  # That may be the model's type.
        config.cache_config.mamba_ssm_cache_dtype = "float32"
    if config.device_config.device_type == "cuda":
        from vllm.models.qwen3_5.nvidia import model as classes

        # With this kernel, the batch size would choose between two norms after each all-reduce.
        classes.flashinfer_trtllm_fused_allreduce_norm = None


def _unsupported_reason(module: Any, config: Any) -> str | None:
    if type(module).__name__ != "QwenGatedDeltaNetAttention":
        return f"it is a {type(module).__name__}"
    if reason := layer.unsupported_reason(module, config.model_config.hf_text_config):
        return reason
    if config.speculative_config:
        return layer.SPECULATION
    if getattr(module, "use_replayssm", False):
        return "ReplaySSM keeps its states in another way"
    if module.disable_tp_for_ba_proj:
        return "its quantization replicates in_proj_ba"
    conv_dtype, recurrent_dtype = module.get_state_dtype()[:2]
    if conv_dtype != module.conv1d.weight.dtype:
        return "its convolution state is not in the model's type"
    return None if recurrent_dtype == torch.float32 else layer.NOT_FP32


def _forward(module: Any, hidden_states: Tensor, qkvz_input: Any = None) -> Tensor:
    from vllm.utils.torch_utils import _encode_layer_name

    qkv, z, a, b = layer.project_in(module, hidden_states)
    core = z.new_empty(z.shape)
    torch.ops.vllm.qwen_gdn_attention_core(qkv, b, a, core, _encode_layer_name(module.prefix))
    return layer.project_out(module, core, z)


def _states(module: Any, batch: Any, count: int) -> DeltaNetStates:
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

    conv, recurrent = module.kv_cache[:2]
    conv = conv if is_conv_state_dim_first() else conv.mT
    slots = batch.non_spec_state_indices_tensor[:count]
    states = DeltaNetStates(recurrent, conv, slots, padding_slot=NULL_BLOCK_ID)
    if batch.has_initial_state is not None:
        states = states._replace(has_initial_state=batch.has_initial_state[:count])
    if checkpoint := getattr(batch, "checkpoint", None):
        offsets, targets = checkpoint.checkpoint_offsets[:count], checkpoint.state_indices[:count]
        states = states._replace(checkpoint_offsets=offsets, checkpoint_slots=targets)
    return states


def _core(module: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    from vllm.forward_context import get_forward_context

    served = layer.find(module)
    assert served is not None
    by_layer = get_forward_context().attn_metadata
    batch = by_layer.get(module.prefix) if isinstance(by_layer, dict) else None
    if batch is None:
        core_attn_out.copy_(served.warm_up(mixed_qkv, a, b))
        return
    starts = batch.non_spec_query_start_loc
    count = min(len(starts) - 1, len(batch.non_spec_state_indices_tensor))
    states = _states(module, batch, count)
    served.advance(mixed_qkv, a, b, starts[: count + 1], states, core_attn_out)


def serve(loaded: LoadedModel) -> dict[str, ServedDeltaNet | str]:
    """Each gated delta net, or why it is declined."""
    from vllm.config import get_current_vllm_config

    config = get_current_vllm_config()
    found: dict[str, ServedDeltaNet | str] = {}
    for name, module in layer.modules(loaded.model):
        if reason := _unsupported_reason(module, config):
            if envs.vllm_invariant_mode():
                raise RouteError(f"{name} would not be batch-invariant: {reason}.")
            found[name] = reason
            continue
        found[name] = ServedDeltaNet(module, config.model_config.hf_text_config)
        module.forward = module.forward_cuda = MethodType(_forward, module)
        module._forward_core = MethodType(_core, module)
    return found
