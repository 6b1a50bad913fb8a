"""Serves SGLang's gated delta nets. The recurrence stays behind its attention backend."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines import hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.layers.gdn import layer as delta_net
from kernel_routes.layers.gdn.layer import ServedDeltaNet
from kernel_routes.ops.gated_delta_net import DeltaNetStates

_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3GatedDeltaNet")
_BACKEND = "sglang.srt.layers.attention.linear.gdn_backend:GDNAttnBackend"


def before_building(model_config: Any) -> None:
    if delta_net.layout_of(model_config.hf_text_config) is None:
        return
    from sglang.srt.environ import envs

    conv_dtype = envs.SGLANG_MAMBA_CONV_DTYPE
    if model_config.dtype == torch.float16 and not conv_dtype.is_set():  # It would be bfloat16.
        conv_dtype.set("float16")


def _unsupported_reason(module: Any, config: Any) -> str | None:
    from sglang.srt.runtime_context import get_exec, get_spec

    if type(module).__name__ not in _CLASSES:
        return f"it is a {type(module).__name__}"
    if reason := delta_net.unsupported_reason(module, config):
        return reason
    settings = get_exec()
    if get_spec().speculative_algorithm:
        return delta_net.SPECULATION
    others = {
        "--enable-linear-replayssm": settings.mamba.enable_linear_replayssm,
        "--enable-int8-mamba-checkpoint": settings.mamba.enable_int8_mamba_checkpoint,
        "--enable-mis": settings.features.enable_mis,
    }
    for flag, is_on in others.items():
        if is_on:
            return f"{flag} keeps its states in another way"
    dtypes = config.mamba2_cache_params.dtype
    if dtypes.conv != module.conv1d.weight.dtype:
        return "its convolution state is not in the model's type"
    return None if dtypes.temporal == torch.float32 else delta_net.NOT_FP32


def _forward(module: Any, hidden_states: Tensor, forward_batch: Any) -> Tensor:
    qkv, z, a, b = delta_net.project_in(module, hidden_states)
    core = module.attn(forward_batch, mixed_qkv=qkv, a=a, b=b)
    return delta_net.project_out(module, core[0], z)


def _states(backend: Any, layer: Any, batch: Any, *, is_decode: bool) -> DeltaNetStates:
    """The prefix cache's snapshots are the op's checkpoints."""
    metadata = backend.forward_metadata
    count = len(metadata.query_start_loc) - 1
    pools = backend.state_layer_cache(layer.layer_id)
    states = DeltaNetStates(pools.temporal, pools.conv[0], metadata.mamba_cache_indices[:count])
    if is_decode and batch.mamba_track_mask is not None:
        offsets, slots = batch.mamba_track_mask, metadata.mamba_track_indices
    elif not is_decode and metadata.has_mamba_track_mask:
        offsets = batch.mamba_track_aligned_lens() * batch.mamba_track_mask
        slots = batch.mamba_track_indices
    else:
        offsets = slots = None
    if offsets is not None:
        states = states._replace(checkpoint_offsets=offsets[:count], checkpoint_slots=slots[:count])
    if is_decode:
        return states
    return states._replace(has_initial_state=batch.extend_prefix_lens[:count])


def _advance(
    original: Callable[..., Tensor],
    backend: Any,
    layer: Any,
    forward_batch: Any,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    **kwargs: Any,
) -> Tensor:
    served = delta_net.find(layer)
    if served is None:
        return original(backend, layer, forward_batch, mixed_qkv, a, b, **kwargs)
    is_decode = original.__name__ == "forward_decode"
    states = _states(backend, layer, forward_batch, is_decode=is_decode)
    starts = backend.forward_metadata.query_start_loc
    out = kwargs.get("linear_attn_output")
    return served.advance(mixed_qkv, a, b, starts, states, None if out is None else out[0])[None]


_PARAMETERS = ("layer", "forward_batch", "mixed_qkv", "a", "b")
# Installed only for a model with such layers, since importing the backend would slow other starts.
_HOOKS = (
    Hook(f"{_BACKEND}.forward_decode", _advance, _PARAMETERS),
    Hook(f"{_BACKEND}.forward_extend", _advance, _PARAMETERS),
    # Prefill graphs then break at each layer, where the batch's own metadata holds.
    Hook(f"{_BACKEND}.supports_prefill_graph_extend", lambda *_: False),
)


def serve(loaded: LoadedModel) -> dict[str, ServedDeltaNet | str]:
    """Each gated delta net, or why it is declined."""
    found: dict[str, ServedDeltaNet | str] = {}
    for name, module in delta_net.modules(loaded.model):
        config = getattr(module, "config", None)
        if reason := _unsupported_reason(module, config):
            found[name] = reason
            continue
        for hook in _HOOKS:
            hooks.install(hook)
        served = found[name] = ServedDeltaNet(module, config)
        served.mark(module.attn)
        module.forward = MethodType(_forward, module)
    return found
