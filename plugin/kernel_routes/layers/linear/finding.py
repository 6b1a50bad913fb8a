"""Finds the layers that a linear route may own, the same way in both engines."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from kernel_routes import models
from kernel_routes.engines import inventory
from kernel_routes.engines.loaded_model import LoadedModel

BYPASSED = "decode reads its weight without calling the layer"
SHARED_WITH_A_DRAFT = "a draft model may share it"


@dataclass(frozen=True)
class LayerClasses:
    """An engine's classes."""

    linear: type[nn.Module]
    embedding: type[nn.Module]
    head: type[nn.Module]
    plain_methods: tuple[type, ...]  # Its unquantized linear and embedding methods.


@dataclass(frozen=True)
class LinearLayer:
    name: str
    module: Any
    unsupported_reason: str | None  # Why the route's hooks would not be reached, or must not be.
    gives_fp32: bool = False  # A head, where the engine is asked for FP32 logits.
    other_reader: str | None = None  # Why its weight must stay an ordinary tensor.
    tables: tuple[Any, ...] = ()  # The embeddings that look rows up in its weight.

    @property
    def is_in_encoder(self) -> bool:
        return inventory.is_in_encoder(self.name)


def _heads(loaded: LoadedModel, classes: LayerClasses) -> set[nn.Module]:
    embeddings = [
        (name.split("."), module)
        for name, module in loaded.model.named_modules(remove_duplicate=False)
        if isinstance(module, classes.embedding)
    ]
    heads = {m for path, m in embeddings if isinstance(m, classes.head) or "lm_head" in path}
    if not heads and loaded.ties_embeddings:
        return {module for path, module in embeddings if "embed_tokens" in path}
    return heads


def _is_linear(name: str, module: nn.Module, classes: LayerClasses) -> bool:
    """Both engines keep a convolution's filters in a linear layer, to shard them."""
    is_convolution = any(part.endswith("conv1d") for part in name.split("."))
    return isinstance(module, classes.linear) and not is_convolution


def _is_under(name: str, layers: tuple[str, ...]) -> bool:
    return any(part in layers for part in name.split("."))


def is_read_directly(name: str) -> bool:
    return _is_under(name, models.weight_reads().always)


def _is_bypassed(name: str, module: Any, model: nn.Module) -> bool:
    reads = models.weight_reads()
    if is_read_directly(name) or type(module).__name__ in reads.by_classes:
        return True
    if any(getattr(module, flag, False) for flag in reads.if_layer_flag):
        return True
    parent, _, attribute = name.rpartition(".")
    block = model.get_submodule(parent)
    for flag, layer in reads.if_block_flag:
        if attribute == layer and getattr(block, flag, False):
            return True
    dual_gemm = getattr(block, "dual_gemm", None)  # SGLang's fused MLP, on Blackwell.
    return attribute == "gate_up_proj" and getattr(dual_gemm, "mode", None) is not None


def _unsupported_reason(
    name: str, module: Any, model: nn.Module, classes: LayerClasses
) -> str | None:
    method = type(getattr(module, "quant_method", None))
    apply = getattr(method, "apply", None)
    if all(apply is not getattr(plain, "apply", None) for plain in classes.plain_methods):
        return f"it has a method of its own, {method.__name__}"
    if _is_bypassed(name, module, model):
        return BYPASSED
    if not isinstance(module._parameters.get("weight"), nn.Parameter):
        return "it holds no weight of its own"
    return None


def _other_reader(
    name: str, module: Any, loaded: LoadedModel, classes: LayerClasses, holders: list[Any]
) -> str | None:
    reads = models.weight_reads()
    is_head = isinstance(module, classes.embedding)
    base_class = classes.embedding if is_head else classes.linear
    for holder in holders:
        if holder is not module and not (is_head and isinstance(holder, classes.embedding)):
            return "it is tied to another layer's"
        kind = type(holder)
        has_own_forward = kind.forward.__module__ != base_class.__module__
        if has_own_forward and not kind.__name__.endswith(reads.never_by_classes):
            return f"{kind.__name__} has a forward of its own"
    if is_head and loaded.has_draft_model:
        return SHARED_WITH_A_DRAFT
    return "the model reads it too" if _is_under(name, reads.sometimes) else None


def find_layers(
    loaded: LoadedModel, classes: LayerClasses, *, fp32_logits: bool
) -> Iterator[LinearLayer]:
    heads = _heads(loaded, classes) if loaded.is_last_stage else set()
    # A LoRA wrapper may hold its base layer's weight. Only a head's multiplies that itself.
    modules = [
        module
        for module in loaded.model.modules()
        if not isinstance(getattr(module, "base_layer", None), classes.linear)
    ]
    by_weight = defaultdict[int, list[Any]](list)
    for module in modules:
        for parameter in module.parameters(recurse=False):
            by_weight[id(parameter)].append(module)
    for name, module in loaded.model.named_modules():
        if owner := loaded.owners.get(module):
            yield LinearLayer(name, module, f"{owner} serves it")
        elif module in heads or _is_linear(name, module, classes):
            holders = by_weight[id(getattr(module, "weight", None))]
            yield LinearLayer(
                name,
                module,
                unsupported_reason=_unsupported_reason(name, module, loaded.model, classes),
                gives_fp32=module in heads and fp32_logits,
                other_reader=_other_reader(name, module, loaded, classes, holders),
                tables=tuple(m for m in holders if isinstance(m, classes.embedding)),
            )
