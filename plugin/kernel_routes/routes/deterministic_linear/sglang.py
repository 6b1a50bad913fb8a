"""deterministic-linear in SGLang."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines import hooks
from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.formats.stored import DTYPES
from kernel_routes.layers.attention import sglang_hooks, sglang_layers
from kernel_routes.layers.gdn import sglang as delta_nets
from kernel_routes.layers.linear import ranks
from kernel_routes.layers.linear import sglang as linear
from kernel_routes.routes.deterministic_linear import model, outer_product, whole_mlp
from kernel_routes.routes.deterministic_linear.model import DeterministicLinear

# Models that hand each layer's result to the all-reduce as it is. Others add to it in place first.
_SUM_UNTOUCHED = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM")


def _all_reduce(
    original: Callable[..., Tensor], coordinator: Any, input_: Tensor, *args: Any, **kw: Any
) -> Tensor:
    """Skips the collective where every rank already has the sum."""
    transport = None if torch.compiler.is_compiling() else ranks.find(coordinator)
    known = None if transport is None else transport.known_sum(input_)
    return original(coordinator, input_, *args, **kw) if known is None else known


_GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"
HOOKS = (
    *linear.HOOKS,
    Hook(f"{_GROUP}.all_reduce", _all_reduce, ("input_",)),
    *outer_product.hooks("sglang.srt.batch_invariant_ops.batch_invariant_ops"),
)


def _has_adapters() -> bool:
    from sglang.srt.runtime_context import get_lora

    return bool(get_lora().enable_lora or get_lora().lora_paths)


def check_settings(runner: Any) -> None:
    from sglang.srt.runtime_context import get_exec, get_parallel

    settings = get_exec()
    parallel = get_parallel()
    has_mode = runner.device != "cuda" or settings.deterministic.enable_deterministic_inference
    # The mode also turns the fused all-reduce kernels off.
    missing_mode = None if has_mode else "--enable-deterministic-inference"
    refused = {
        "DP attention": parallel.attn_dp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.dcp_enabled,
        "--enable-layernorm-sp": getattr(parallel, "enable_layernorm_sp", False),
        "--enable-attn-tp-input-scattered": parallel.enable_attn_tp_input_scattered,
        "--enable-quant-communications": settings.comm.enable_quant_communications,
        "--enable-symm-mem": settings.comm.enable_symm_mem,  # It adds the bias after rounding.
    }
    model.check_settings(parallel.tp_size, missing_mode, refused)
    delta_nets.before_building(runner.model_config)
    text_config = runner.model_config.hf_text_config
    if whole_mlp.is_needed(text_config, parallel.tp_size) and not _has_adapters():
        whole_mlp.in_sglang(text_config)


def _close_bypasses(module: Any) -> None:
    """Turns off fused GEMMs that bypass the layers at small batches, and sum in another order."""
    if fused := getattr(module, "dual_gemm", None):  # On Blackwell.
        weight = getattr(getattr(module, "gate_up_proj", None), "weight", None)
        if weight is not None and weight.dtype in DTYPES:
            fused.mode = None
    fused_weight = getattr(module, "_fused_in_proj_weight", None)  # A gated delta net's.
    if fused_weight is not None and fused_weight.dtype in DTYPES:
        module._fused_in_proj_weight = None
        module.finalize_fused_in_proj = lambda: None  # Each update would fuse them again.


def _attach_attention(loaded: LoadedModel) -> str | None:
    """On SGLang's own pool, unless packed-kv has it. Returns why it stays SGLang's, if it does."""
    if loaded.attention or not sglang_layers.find(loaded.model):
        return None
    if reason := sglang_layers.unsupported_reason(loaded.runner, loaded.model, is_packed=False):
        return reason
    from kernel_routes.layers.attention import sglang_backend

    hooks.install(sglang_hooks.BACKEND)  # Only now, since older releases build theirs otherwise.
    sglang_backend.take_over(loaded, is_packed=False)
    return None


def attach(route: str, loaded: LoadedModel) -> DeterministicLinear:
    from sglang.srt.layers.linear import RowParallelLinear

    outer_product.require_exact(loaded.device)
    for module in loaded.model.modules():
        _close_bypasses(module)
    layers = list(linear.find_layers(loaded))
    transport = linear.tp_transport(loaded)
    has_adapters = _has_adapters()  # They add in place too.
    transport.remembers_sums = type(loaded.model).__name__ in _SUM_UNTOUCHED and not has_adapters
    return DeterministicLinear(
        loaded,
        layers,
        RowParallelLinear,
        transport,
        delta_nets.serve(loaded),
        _attach_attention(loaded),
    )
