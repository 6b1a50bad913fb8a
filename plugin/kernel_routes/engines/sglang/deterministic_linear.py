"""deterministic-linear in SGLang."""

from typing import Any

from torch import Tensor

from kernel_routes.engines import deterministic_layer, deterministic_linear
from kernel_routes.engines.deterministic_linear import DeterministicLinear
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.sglang.linear_layers import find_layers, method_hooks
from kernel_routes.formats.stored import DTYPES


def _try_head(lm_head: Any, x: Tensor, fp32: bool) -> Tensor | None:
    if deterministic_layer.find(lm_head) is None:
        return None
    # Some models keep their last norm in FP32. The kernels take 16-bit operands only.
    return deterministic_layer.whole_output(lm_head, x.to(lm_head.weight.dtype), None, fp32=fp32)


HOOKS = method_hooks(deterministic_layer.try_linear, _try_head)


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
    deterministic_linear.check_settings(parallel.tp_size, missing_mode, refused)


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
    return DeterministicLinear(loaded, find_layers(loaded), RowParallelLinear, tp_group)
