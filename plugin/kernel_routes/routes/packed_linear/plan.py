"""packed-linear on a planned model."""

from collections.abc import Iterator

import torch

from kernel_routes import envs
from kernel_routes.cuda.compiler import KernelSpec
from kernel_routes.kernels.formats import lookup
from kernel_routes.kernels.gemm import heuristics, runtime
from kernel_routes.layers.linear.plan import find_layers
from kernel_routes.planning.layers import Kind
from kernel_routes.planning.model import Estimate, PlannedModel
from kernel_routes.routes.packed_linear import autotune
from kernel_routes.routes.packed_linear.model import scratch_bytes
from kernel_routes.tiles import SEGMENTS


def estimate(route: str, model: PlannedModel) -> Estimate:
    found = Estimate()
    keep = bool(envs.KEEP_ORIGINAL.get())
    for layer, engine_reason in find_layers(model):
        (shape,) = layer.shapes
        packed = model.packed(shape, keep_original=keep)
        reason = engine_reason or heuristics.shape_unsupported_reason(
            model.gpu, model.dtype, *shape
        )
        if reason:
            found.declined[layer.name] = reason
        elif layer.kind is Kind.ROUTER and model.engine == "vllm" and not keep:
            found.declined[layer.name] = "GateLinear has a forward of its own"
        elif keep and packed.nbytes > model.room_for_copies:
            found.declined[layer.name] = f"past the bound ({envs.MAX_EXTRA_MEMORY.name})"
        else:
            model.stored[layer.name] = packed
            found.served[layer.name] = packed.nbytes
            found.extra_bytes += packed.nbytes - (0 if keep else layer.nbytes)
            if keep:
                model.room_for_copies -= packed.nbytes
            else:
                found.scratch_bytes = max(found.scratch_bytes, scratch_bytes(*shape))
    return found


def preload(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    by_shape = {model.stored[name].shape: model.stored[name] for name in found.served}
    for weight in by_shape.values():
        runtime.preload(weight, SEGMENTS if model.is_invariant else None)
        yield from model.packing_kernels()
    if any(layer.is_tied and layer.name in found.served for layer in model.layers):
        yield from (lookup.kernel_spec(model.dtype, ids) for ids in (torch.int32, torch.int64))


def calibration_kernels(model: PlannedModel, found: Estimate) -> Iterator[KernelSpec]:
    """The tiles that start-up will try."""
    assert model.gpu is not None
    for rows, columns in {model.stored[name].shape for name in found.served}:
        yield from autotune.kernel_specs(model.gpu, (rows, columns))
