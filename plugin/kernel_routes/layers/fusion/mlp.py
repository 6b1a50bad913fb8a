"""Joins an MLP's activation to the packed GEMM ahead of it, which saves a launch and a pass.

A compiled graph shows that nothing else reads the GEMM: see chain.py. Elsewhere that is known
only of some MLP classes. Their own `forward` still runs, with the GEMM's layer returning the
activated result, and the activation's layer passing it on.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes import models
from kernel_routes.cuda import device as devices
from kernel_routes.errors import RouteError
from kernel_routes.formats.stored import StoredWeight
from kernel_routes.kernels.gemm import heuristics, runtime
from kernel_routes.layers.linear import layer as linear
from kernel_routes.layers.norm.layer import RoutedActivation

GEMM = "gate_up_proj"


class _Forward:
    """In place of an MLP's."""

    def __init__(self, mlp: Any, gemm: linear.RoutedLinear, last: RoutedActivation) -> None:
        self._children, self._original = mlp._modules, mlp.forward
        self._gemm, self._last = gemm, last

    def _activated(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        gemm: Any = self._gemm
        last = self._last
        if (run := gemm.bare_plan(x, bias, last.kind)) is not None:
            gemm.calls += 1
            last.calls, last.has_run_joined = last.calls + 1, True
            (last.done,) = run(x, (gemm.entry.stored,), bias)
        return last.done

    def _is_watched(self) -> bool:
        """By a LoRA wrapper or a hook, which must see the GEMM as it is."""
        gemm, last = self._gemm.module, self._last.module
        has_hooks = gemm._forward_hooks or last._forward_pre_hooks or last._forward_hooks
        is_wrapped = self._children[GEMM] is not gemm
        return bool(is_wrapped or has_hooks or nn.modules.module._global_forward_hooks)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_watched():
            return self._original(*args, **kwargs)
        self._gemm.with_next = self._activated
        try:
            out = self._original(*args, **kwargs)
        finally:
            self._gemm.with_next, lost, self._last.done = None, self._last.done, None
        if lost is not None:
            raise RouteError(f"This MLP does not hand its {GEMM} straight to its activation.")
        return out


def gemm_of(mlp: nn.Module, *, is_compiled: bool) -> Any:
    """Its gate-and-up layer, if that can end in the activation. The CPU stands in with two ops."""
    gemm = linear.find(getattr(mlp, GEMM, None))
    weight = gemm and gemm.entry and gemm.entry.stored
    if not gemm or not weight or weight.original is not None or gemm.rows % 2:
        return None
    if not is_compiled and type(mlp).__name__ not in models.fusable_mlps():
        return None
    device = devices.index_of(weight.data)
    return gemm if device is None or _has_a_kernel(device, weight, gemm.segments) else None


def _has_a_kernel(device: int, weight: StoredWeight, segments: int | None) -> bool:
    return any(heuristics.activated_batches(devices.gpu(device), weight, segments))


def join(mlp: nn.Module, last: RoutedActivation, *, is_compiled: bool) -> bool:
    if (gemm := gemm_of(mlp, is_compiled=is_compiled)) is None:
        return False
    if not is_compiled:
        vars(mlp)["forward"] = _Forward(mlp, gemm, last)
    last.source = gemm
    runtime.preload_activated(gemm.entry.stored, gemm.segments, last.kind)
    return True
