"""deterministic-linear in SGLang."""

from typing import Any

from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.formats.stored import DTYPES
from kernel_routes.routes.deterministic_linear import model
from kernel_routes.routes.deterministic_linear.model import DeterministicLinear
from kernel_routes.routes.linear import sglang as linear

HOOKS = linear.HOOKS


def check_settings(runner: Any) -> None:
    from sglang.srt.runtime_context import get_exec, get_parallel

    settings, parallel = get_exec(), get_parallel()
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


def adopt(route: str, loaded: LoadedModel) -> DeterministicLinear:
    from sglang.srt.layers.linear import RowParallelLinear
    from sglang.srt.runtime_context import get_parallel

    for module in loaded.model.modules():
        # On Blackwell, small batches would bypass an unquantized gate_up_proj.
        if fused := getattr(module, "dual_gemm", None):
            weight = getattr(getattr(module, "gate_up_proj", None), "weight", None)
            if weight is not None and weight.dtype in DTYPES:
                fused.mode = None
    tp_group = get_parallel().tp_group
    return DeterministicLinear(loaded, linear.find_layers(loaded), RowParallelLinear, tp_group)
