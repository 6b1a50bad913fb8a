"""packed-linear's layers in an ordinary torch model."""

import logging
from collections import defaultdict
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from kernel_routes.cuda.device import arch_name
from kernel_routes.errors import RouteError
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels import dispatch, eligibility
from kernel_routes.routes.linear import layer
from kernel_routes.selection import Target, find, obstacle
from kernel_routes.weights import released
from kernel_routes.weights.entry import UNWATCHABLE, Entry
from kernel_routes.weights.store import WeightStore

Model = TypeVar("Model", bound=nn.Module)
_log = logging.getLogger(__name__)


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward


def _is_ordinary(module: nn.Module) -> bool:
    is_table = type(module).forward is nn.Embedding.forward and module.max_norm is None
    return (is_table or _is_linear(module)) and "forward" not in vars(module)


def _stock(module: nn.Module, x: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(x, module.get_parameter("weight"), bias)


def _multiply(module: nn.Linear, x: Tensor) -> Tensor:
    out = layer.try_linear(module, x, module.bias)
    return _stock(module, x, module.bias) if out is None else out


def _holders(model: nn.Module) -> list[dict[str, nn.Module]]:
    """For each weight that can be packed, the modules that hold it."""
    found = defaultdict[int, dict[str, nn.Module]](dict)
    for name, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            if key != "bias":
                found[id(parameter)][name] = module
    return [
        group
        for group in found.values()
        if all(map(_is_ordinary, group.values())) and any(map(_is_linear, group.values()))
    ]


def pack_model(model: Model) -> Model:
    """Replaces the BF16 linear weights by packed ones, in place and for inference only.

    Move the model to its device first. A tied embedding is looked up from the packed weight.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, not a {type(model).__name__}.")
    entries, reasons = [], []
    for group in _holders(model):
        name, linear = next(item for item in group.items() if _is_linear(item[1]))
        weight = linear.get_parameter("weight")
        reason = eligibility.obstacle(weight) or (UNWATCHABLE if weight.is_inference() else None)
        if reason := reason or obstacle(
            find("packed-linear"), Target(arch=arch_name(weight.device))
        ):
            reasons.append(f"{name}: {reason}")
            continue
        weight.requires_grad_(False)
        if released.is_aliased(weight):  # As a view of a checkpoint's file is.
            weight.data = weight.detach().clone()
        entry = Entry(name, linear, None)
        WeightStore(_log, bound=0).hold(PackedWeight, [entry])
        entries.append(entry)
        for module in group.values():
            served = layer.RoutedLinear(module, _stock)
            served.entry = entry
            module.forward = partial(_multiply, module) if _is_linear(module) else served.look_up  # type: ignore[arg-type]
    if not entries and not any(map(layer.find, model.modules())):
        raise RouteError(
            f"No layer can be packed. {next(iter(reasons), 'None is a plain nn.Linear')}."
        )
    for packed in {entry.stored.shape: entry.stored for entry in entries if entry.stored}.values():
        dispatch.preload(packed, None)
    _log.info("Packed %d linear layers, and left %d.", len(entries), len(reasons))
    torch.cuda.empty_cache()
    return model
