"""Decides which MLPs have their activation fused with their GEMM (activated_gemm.py).

A compiled graph shows that nothing else reads the GEMM's result. Elsewhere that is known only of
some MLP classes, whose `forward` is wrapped.
"""

from typing import Any

import torch
from torch import nn

from kernel_routes import models
from kernel_routes.cuda import device as devices
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.gemm import heuristics, runtime
from kernel_routes.layers.fusion.activated_gemm import ActivatedGemm, State
from kernel_routes.layers.linear import layer as linear
from kernel_routes.layers.norm.layer import RoutedActivation

GEMM = "gate_up_proj"


class _FusedForward:
    """Wraps an MLP's `forward`, and lets its layers run fused for as long as that takes."""

    def __init__(self, mlp: Any, fusion: ActivatedGemm) -> None:
        self._children = mlp._modules
        self._original = mlp.forward
        self._fusion = fusion

    def _is_watched(self) -> bool:
        """Whether a LoRA wrapper or a hook must see the GEMM's own result."""
        gemm = self._fusion.gemm.module
        activation = self._fusion.activation.module
        return bool(
            self._children[GEMM] is not gemm
            or gemm._forward_hooks
            or activation._forward_pre_hooks
            or activation._forward_hooks
            or nn.modules.module._global_forward_hooks
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_watched():
            return self._original(*args, **kwargs)
        self._fusion.begin_forward()
        try:
            out = self._original(*args, **kwargs)
        finally:
            last_state = self._fusion.end_forward()
        if last_state is State.AWAITING_ACTIVATION:
            raise RouteError(f"This MLP does not hand its {GEMM} straight to its activation.")
        return out


def gemm_of(mlp: nn.Module, *, is_compiled: bool) -> Any:
    """The MLP's gate-and-up layer, if it can be fused. The CPU runs the fusion as two ops."""
    gemm = linear.find(getattr(mlp, GEMM, None))
    if gemm is None or gemm.entry is None:
        return None
    weight = gemm.entry.stored
    if weight is None or weight.original is not None or gemm.rows % 2:
        return None
    if not is_compiled and type(mlp).__name__ not in models.fusable_mlps():
        return None
    device = devices.index_of(weight.data)
    return gemm if device is None or _has_a_kernel(device, weight, gemm.segments) else None


def _has_a_kernel(device: int, weight: StoredWeight, segments: int | None) -> bool:
    return any(heuristics.activated_batches(devices.gpu(device), weight, segments))


def fuse(
    mlp: nn.Module, activation: RoutedActivation, *, is_compiled: bool
) -> ActivatedGemm | None:
    """Fuses the activation with the MLP's gate-and-up GEMM, if that can be done."""
    gemm = gemm_of(mlp, is_compiled=is_compiled)
    if gemm is None:
        return None
    fusion = ActivatedGemm(gemm, activation)
    if not is_compiled:
        vars(mlp)["forward"] = _FusedForward(mlp, fusion)
    runtime.preload_activated(gemm.entry.stored, gemm.segments, activation.kind)
    return fusion
