"""packed-linear's layers in an ordinary torch model."""

import copy
import copyreg
import functools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from kernel_routes.cuda.device import arch_name
from kernel_routes.engines import hooks, saving
from kernel_routes.errors import RouteError
from kernel_routes.formats.packed import PackedWeight
from kernel_routes.kernels.formats.pack import survey
from kernel_routes.kernels.gemm import heuristics, runtime
from kernel_routes.layers.linear import layer
from kernel_routes.selection import Target, find, unsupported_reason
from kernel_routes.weights import freed_tensor, round_trip
from kernel_routes.weights.entry import UNWATCHABLE, Entry, free

Model = TypeVar("Model", bound=nn.Module)
_log = logging.getLogger(__name__)
_SAVE_PRETRAINED = hooks.Hook(
    "transformers.modeling_utils:PreTrainedModel.save_pretrained", saving.identifying
)


class _PackedModule(nn.Module):
    """Reads its weight in packed form while that is a freed one, and else runs as it did."""

    weight: Tensor
    _plain_class: type[nn.Module]

    def attach(self) -> None:
        module = weakref.proxy(self)  # So that a model's memory goes as soon as the model does.
        served = layer.RoutedLinear(module, _stock)
        served.entry = Entry("", module)

    def _served(self) -> layer.RoutedLinear | None:
        served, weight = layer.find(self), self.weight
        if served is None or (weight.requires_grad and torch.is_grad_enabled()):
            return None
        is_alike = (weight.shape, weight.dtype) == ((served.rows, served.columns), served.dtype)
        return served if is_alike and isinstance(weight, freed_tensor.FreedWeight) else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Torch would convert a freed weight into a new parameter, and so untie it."""
        if freed_tensor.values_of(self.weight):
            with torch.no_grad():
                converted = fn(self.weight)
            if not converted.is_meta:
                self.weight.data = converted
        super()._apply(fn, recurse)
        served = layer.find(self)
        if served and (served.dtype, served.key.device) != (self.weight.dtype, self.weight.device):
            self.attach()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return {k: v for k, v in state.items() if not isinstance(v, layer.RoutedLinear)}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved is the ordinary module, which loads where the plugin is not installed."""
        rebuild = copyreg._reconstructor  # type: ignore[attr-defined]
        return rebuild, (self._plain_class, object, None), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        copied.attach()
        return copied


class _PackedLinear(_PackedModule):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        served = None if _needs_torchs_linear(input) else self._served()
        out = served.whole_output(input, self.bias) if served else None
        return _stock(self, input, self.bias) if out is None else out


class _PackedEmbedding(_PackedModule):
    def forward(self, input: Tensor) -> Tensor:
        # Dynamo fails on the head if it has seen their weight here. The op looks at it instead.
        served = layer.find(self) if torch.compiler.is_compiling() else self._served()
        out: Tensor = served.look_up(input) if served else self._plain_class.forward(self, input)
        return out


@functools.cache
def _packed_class(plain: type) -> type[_PackedModule]:
    """It keeps the name, by which Transformers knows some layers."""
    packed = _PackedLinear if issubclass(plain, nn.Linear) else _PackedEmbedding
    return type(plain.__name__, (packed, plain), {"_plain_class": plain, "__module__": __name__})


def _stock(module: _PackedModule, x: Tensor, bias: Tensor | None) -> Tensor:
    weight = module.weight
    if torch.is_autocast_enabled(x.device.type) and isinstance(weight, freed_tensor.FreedWeight):
        weight = weight.clone()  # Autocast passes a freed weight by.
    return nn.functional.linear(x, weight, bias)


def _needs_torchs_linear(x: Tensor) -> bool:
    """The packed GEMM follows neither autocast, nor torch.func, nor forward-mode derivatives."""
    device = x.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != torch.bfloat16:
        return True
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, _PackedLinear.forward)


def _is_ordinary(module: nn.Module) -> bool:
    looks_up = type(module).forward in (nn.Embedding.forward, _PackedEmbedding.forward)
    is_table = looks_up and module.max_norm is None
    return (is_table or _is_linear(module)) and "forward" not in vars(module)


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
        if all(map(_is_ordinary, group.values()))
        and all("weight" in module._parameters for module in group.values())
        and any(map(_is_linear, group.values()))
    ]


def _pack(name: str, weight: Tensor) -> str | None:
    """Returns the reason, if the weight stays as it is."""
    values = freed_tensor.values_of(weight)
    if values is not None and values.buffer is not None and freed_tensor.is_whole(weight):
        return None
    target = Target(arch=arch_name(weight.device))
    if reason := heuristics.unsupported_reason(weight) or unsupported_reason(
        find("packed-linear"), target
    ):
        return reason
    if weight.is_inference():
        return UNWATCHABLE
    if values is not None:
        freed_tensor.restore(weight)
    if freed_tensor.keeps_address(weight):
        return "other code has taken its address"
    if freed_tensor.is_aliased(weight):  # As a view of a checkpoint's file is.
        weight.data = weight.detach().clone()
    found = survey(PackedWeight, weight.detach())
    return None if free(PackedWeight, f"{name}.weight", weight, found) else round_trip.FAILURE


def pack_model(model: Model) -> Model:
    """Replaces the BF16 linear weights by packed ones, in place and for inference only.

    Move the model to its device first. A tied embedding is looked up from the packed weight.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, not a {type(model).__name__}.")
    for hook in saving.HOOKS:
        hooks.install(hook)
    if hasattr(model, "save_pretrained"):
        hooks.install(_SAVE_PRETRAINED)
    packed, reasons = [], []
    for group in _holders(model):
        name, linear = next(item for item in group.items() if _is_linear(item[1]))
        weight = linear.get_parameter("weight")
        if reason := _pack(name, weight):
            reasons.append(f"{name}: {reason}")
            continue
        weight.requires_grad_(False)
        packed.append(Entry(name, linear).current())
        for module in group.values():
            if not isinstance(module, _PackedModule):
                module.__class__ = _packed_class(module.__class__)  # type: ignore[arg-type]
            assert isinstance(module, _PackedModule)
            module.attach()
    if not packed:
        raise RouteError(
            f"No layer can be packed. {next(iter(reasons), 'None is a plain nn.Linear')}."
        )
    for stored in {stored.shape: stored for stored in packed if stored}.values():
        runtime.preload(stored, None)
    _log.info("Packed %d linear layers, and left %d.", len(packed), len(reasons))
    return model
