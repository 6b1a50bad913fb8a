"""The norm-activation route over a whole model, the same way in both engines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from kernel_routes import selection
from kernel_routes.autotune.self_check import SelfTest
from kernel_routes.cuda import launch
from kernel_routes.engines import inventory, subclasses
from kernel_routes.engines.loaded_model import LoadedModel
from kernel_routes.engines.report import NOT_CALLED, RouteReport
from kernel_routes.formats.stored import DTYPES
from kernel_routes.kernels.norm.act_and_mul import Activation
from kernel_routes.kernels.norm.rms_norm import MOST_COLUMNS
from kernel_routes.layers.fusion import mlp, rope
from kernel_routes.layers.fusion.activated_gemm import ActivatedGemm
from kernel_routes.layers.linear import layer as linear
from kernel_routes.layers.norm.layer import RoutedActivation, RoutedNorm, decline
from kernel_routes.routes.norm_activation import self_tests as checks

NAME = "norm-activation"
QUANTIZED = "its block is quantized, and the engine may fuse it with an input's quantization"
# The gain is that packed weights stream while it runs. Alone, it is no faster than the engine's.
NOTHING_PACKED = "its block has no packed weight; name the route to use it"
NO_GRAPHS = "with no CUDA graphs, the engine's costs the host less; name the route to use it"
WITH_ROPE = "the engine fuses it with RoPE"

OF_QUERIES_AND_KEYS = ("q_norm", "k_norm")
# Subclasses whose `forward` only reshapes or gathers around their base class's.
_WRAP_THEIR_BASE = ("TPAwareNormMixin", "Glm4vRMSNorm", "Gemma3nRMSNorm")


@dataclass(frozen=True)
class LayerClasses:
    """An engine's classes."""

    linear: type[nn.Module]
    norm: type[nn.Module]
    zero_centered_norms: tuple[type[nn.Module], ...]
    silu: type[nn.Module]
    gelu: type[nn.Module]


@dataclass(frozen=True)
class Found:
    name: str
    module: Any
    parent: Any
    is_norm: bool

    @property
    def is_of_queries_or_keys(self) -> bool:
        return self.name.rpartition(".")[2] in OF_QUERIES_AND_KEYS

    @property
    def is_on_residual_stream(self) -> bool:
        """A norm of the residual stream, as opposed to one inside attention."""
        return self.is_norm and not {"self_attn", "attn"}.intersection(self.name.split("."))


def _find_layers(model: nn.Module, classes: LayerClasses) -> Iterator[Found]:
    """Finds them by class name too, so that the report lists kinds that the route does not know."""
    for name, module in model.named_modules():
        kind = type(module).__name__
        is_norm = isinstance(module, classes.norm) or "RMSNorm" in kind
        if is_norm or isinstance(module, (classes.silu, classes.gelu)) or kind.endswith("AndMul"):
            path = name.split(".")[:-1]
            parent = model.get_submodule(".".join(path))
            if not is_norm and len([*parent.children()]) == 1:  # Only a wrapper.
                parent = model.get_submodule(".".join(path[:-1]))
            yield Found(name, module, parent, is_norm)


def _wraps_its_base(owner: type, module: nn.Module) -> bool:
    if owner.__name__ == "K2HorizonRMSNorm":
        return bool(module.n_groups == 1)
    return owner.__name__ in _WRAP_THEIR_BASE


def _has_math_of_its_own(module: nn.Module, classes: LayerClasses) -> bool:
    known = classes.norm, *classes.zero_centered_norms, classes.silu, classes.gelu
    kind = type(module)
    base = next((each for each in kind.__mro__ if each in known), None)
    if base is None:
        return True
    if any(name.startswith("forward_") and not hasattr(base, name) for name in dir(kind)):
        return True  # The model may call that instead.
    harmless = ["extra_repr", "_torch_compile_forward"]  # The hook comes before the latter.
    owner = subclasses.overrides(kind, base).get("forward")
    if owner and _wraps_its_base(owner, module):
        harmless.append("forward")
    return subclasses.unsupported_reason(kind, base, harmless) is not None


def _is_quantized(block: nn.Module, linear: type[nn.Module]) -> bool:
    """Looks at the block's own linear layers, and not at those in a list of other blocks."""
    if isinstance(block, linear):
        weight = getattr(block, "weight", None)
        return weight is None or weight.dtype not in (*DTYPES, torch.float32)
    children = (child for child in block.children() if not isinstance(child, nn.ModuleList))
    return any(_is_quantized(child, linear) for child in children)


def _norm_unsupported_reason(norm: Any) -> str | None:
    if not getattr(norm, "has_weight", True):
        return "it has no weight"
    if getattr(norm, "variance_size_override", None) is not None:
        return "it takes the variance of part of a row"
    if norm.weight.dtype not in DTYPES:
        return f"its weight is {str(norm.weight.dtype).removeprefix('torch.')}"
    if len(norm.weight) > MOST_COLUMNS:
        return f"it has over {MOST_COLUMNS} columns"
    return None


def _unsupported_reason(
    found: Found, classes: LayerClasses, dtype: torch.dtype | None
) -> str | None:
    module = found.module
    if inventory.is_in_encoder(found.name):
        return "it is in an encoder"
    if _has_math_of_its_own(module, classes):
        return f"{type(module).__name__} has a forward of its own"
    if not found.is_of_queries_or_keys and _is_quantized(found.parent, classes.linear):
        return QUANTIZED
    if found.is_norm:
        return _norm_unsupported_reason(module)
    if isinstance(module, classes.gelu) and module.approximate != "tanh":
        return "its GELU is not the tanh form"
    return None if dtype else "the model is neither bfloat16 nor float16"


def _has_packed_weights(block: nn.Module) -> bool:
    """Goes by configuration and not by what found room, because an engine caches its graph."""
    return any(layer and layer.entry for layer in map(linear.find, block.modules()))


def host_time_reason(found: Found, *, has_graphs: bool) -> str | None:
    """With no CUDA graphs the host sets the pace, and PDL overlap on the GPU gains nothing."""
    is_avoided = found.is_norm and not has_graphs and selection.is_left_to_auto(NAME)
    return NO_GRAPHS if is_avoided else None


class Engine(NamedTuple):
    classes: LayerClasses
    unsupported_reason: Callable[[Found], str | None]  # Why the engine must keep a layer.
    is_compiled: bool = False


def _dtype_of(model: nn.Module) -> Any:
    return next((p.dtype for p in model.parameters() if p.dtype in DTYPES), None)


def _with_reasons(model: nn.Module, engine: Engine) -> Iterator[tuple[Found, str | None]]:
    """Each layer, and why the route declines it."""
    dtype = _dtype_of(model)
    needs_packed = selection.is_left_to_auto(NAME)
    for found in _find_layers(model, engine.classes):
        reason = _unsupported_reason(found, engine.classes, dtype)
        if not reason:
            reason = engine.unsupported_reason(found)
        if reason == WITH_ROPE and selection.is_listed("on-policy"):  # Its attention calls them.
            reason = None
        if not reason and needs_packed and not _has_packed_weights(found.parent):
            reason = NOTHING_PACKED
        yield found, reason


def self_tests(loaded: LoadedModel, engine: Engine) -> Iterator[SelfTest]:
    """They run before any layer is attached, so that a failure leaves the model as it was."""
    classes = engine.classes
    dtype = _dtype_of(loaded.model)
    for found, reason in _with_reasons(loaded.model, engine):
        if reason:
            continue
        module = found.module
        if found.is_norm:
            zero_centered = isinstance(module, classes.zero_centered_norms)
            yield SelfTest(checks.norm, (len(module.weight), module.weight.dtype, zero_centered))
            continue
        is_gelu = isinstance(module, classes.gelu)
        yield SelfTest(checks.activation, (dtype, is_gelu))
        if gemm := mlp.gemm_of(found.parent, is_compiled=engine.is_compiled):
            kind = Activation.GELU_TANH if is_gelu else Activation.SILU
            shape = gemm.rows, gemm.columns
            yield SelfTest(checks.activated_gemm, (shape, dtype, gemm.segments, kind))


class NormActivation:
    def __init__(self, loaded: LoadedModel, engine: Engine) -> None:
        self._served: dict[str, RoutedNorm | RoutedActivation] = {}
        self._declined: dict[str, str] = {}
        self._fusions: list[ActivatedGemm] = []
        self._head_norms: dict[str, nn.Module] = {}
        dtype = _dtype_of(loaded.model)
        for found, reason in _with_reasons(loaded.model, engine):
            if found.is_of_queries_or_keys:
                self._head_norms[found.name] = found.module
            if reason:
                self._declined[found.name] = reason
                decline(found.module)
            elif found.is_norm:
                self._attach_norm(found, engine, loaded.device)
            else:
                self._attach_activation(found, engine, loaded.device, dtype)
        if loaded.device.type == "cuda":
            for layer in self._served.values():
                launch.load_kernel(layer.kernel_spec(), loaded.device.index)

    def _attach_norm(self, found: Found, engine: Engine, device: torch.device) -> None:
        module = found.module
        eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
        zero_centered = isinstance(module, engine.classes.zero_centered_norms)
        self._served[found.name] = RoutedNorm(module, device, eps, zero_centered)

    def _attach_activation(
        self, found: Found, engine: Engine, device: torch.device, dtype: torch.dtype
    ) -> None:
        is_gelu = isinstance(found.module, engine.classes.gelu)
        activation = RoutedActivation(found.module, dtype, device, is_gelu)
        self._served[found.name] = activation
        fusion = mlp.fuse(found.parent, activation, is_compiled=engine.is_compiled)
        if fusion is not None:
            self._fusions.append(fusion)

    def report(self) -> RouteReport:
        run = sum(fusion.has_run for fusion in self._fusions)
        note = f"{run} of {len(self._fusions)} activations have run fused with their packed GEMM"
        in_rope = [name for name, norm in self._head_norms.items() if rope.is_fused(norm)]
        declined = self._declined | dict.fromkeys(in_rope, rope.IS_FUSED)
        calls = {name: layer.calls for name, layer in self._served.items() if name not in in_rope}
        if any(calls.values()):  # A step has run, so it did not call the others.
            declined |= {name: NOT_CALLED for name, count in calls.items() if not count}
            calls = {name: count for name, count in calls.items() if count}
        return RouteReport(calls, declined, 0, (note,) if self._fusions else ())
