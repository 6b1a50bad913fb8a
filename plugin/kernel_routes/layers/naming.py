"""An engine's modules, by the names that Transformers gives them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

_OF_ATTENTION = ("qkv_proj", "o_proj", "attn", "q_norm", "k_norm", "rotary_emb")


def language_model(model: nn.Module) -> nn.Module:
    """The part of a vision-language wrapper that has `model` and `lm_head`, or the model itself."""
    found: nn.Module = getattr(model, "language_model", model)
    return found


def is_own_attention(layer: nn.Module) -> bool:
    """In SGLang's hybrid models, a decoder layer holds the parts of its attention itself."""
    return hasattr(layer, "self_attention") and hasattr(layer, "qkv_proj")


def named_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """With duplicates. A layer that is its own attention comes again, as its `self_attn`."""
    yield path, module
    prefix = f"{path}." if path else ""
    is_attention = is_own_attention(module)
    if is_attention:
        yield f"{prefix}self_attn", module
    for name, child in module._modules.items():
        if child is not None:
            block = "self_attn." if is_attention and name in _OF_ATTENTION else ""
            yield from named_modules(child, f"{prefix}{block}{name}")
