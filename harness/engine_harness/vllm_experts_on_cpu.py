"""vLLM's own experts on the CPU, and the backend that it would choose on Hopper."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_routes.engines.hooks import Hook, install_on_import

_PACKAGE = "vllm.model_executor.layers.fused_moe"
_GPU_CLASSES = (
    "flashinfer_cutedsl_sm90_moe:FlashInferCuteDSLSm90Experts",
    "triton_moe:TritonExperts",
)


def _experts(native: Callable[..., None], out: Tensor, x: Tensor, *operands: Any) -> None:
    w13, w2, w13_bias, w2_bias, weights, ids, activation, *_ = operands
    if activation != "silu" or w13_bias is not None or w2_bias is not None:
        raise NotImplementedError("The CPU stand-in does SiLU only, and no biases.")
    gate, up = torch.einsum("enh,th->etn", w13.float(), x.float()).chunk(2, dim=-1)
    rows = torch.einsum("ehi,eti->eth", w2.float(), torch.nn.functional.silu(gate) * up)
    chosen = ids == torch.arange(len(w13))[:, None, None]
    out.copy_(((weights * chosen).sum(-1, keepdim=True) * rows).sum(0))


def _as_on_hopper(*_: Any) -> list[Any]:
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

    return [UnquantizedMoeBackend.FLASHINFER_CUTEDSL]


def _keep_an_alias(process: Callable[..., None], method: Any, layer: Any) -> None:
    layer.harness_alias = layer.w2_weight.clone()
    layer.w2_weight = torch.nn.Parameter(layer.harness_alias, requires_grad=False)
    process(method, layer)


def register() -> None:
    """With HARNESS_HOPPER_EXPERTS, stock experts load and are reordered, but cannot run.

    With HARNESS_ALIASED_EXPERTS, the model replaces a loaded weight by one that it shares.
    """
    stand_ins: dict[str, Callable[..., Any]] = {
        f"{_PACKAGE}.experts.cpu_moe:cpu_prepack_moe_weight": lambda _, weight, isa: weight,
        f"{_PACKAGE}.experts.cpu_moe:cpu_fused_moe": _experts,
    }
    if "HARNESS_HOPPER_EXPERTS" in os.environ:
        stand_ins[f"{_PACKAGE}.oracle.unquantized:_get_priority_backends"] = _as_on_hopper
        for kind in _GPU_CLASSES:
            stand_ins[f"{_PACKAGE}.experts.{kind}._supports_current_device"] = lambda _: True
    if "HARNESS_ALIASED_EXPERTS" in os.environ:
        method = f"{_PACKAGE}.unquantized_fused_moe_method:UnquantizedFusedMoEMethod"
        stand_ins[f"{method}.process_weights_after_loading"] = _keep_an_alias
    for target, stand_in in stand_ins.items():
        install_on_import(Hook(target, stand_in), required=False)  # Older releases lack them.
