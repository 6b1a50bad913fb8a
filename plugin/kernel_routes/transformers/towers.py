"""Vision-language models, whose text is matched. The tower stays, so that checkpoints keep it."""

from typing import Any

from torch import nn

from kernel_routes.errors import RouteError
from kernel_routes.models.common import matching

# The keywords that only the module around the tower takes. The decoder checks all the others.
_IMAGE_KEYWORDS = (
    *("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"),
    "mm_encoder_outputs",
)


def image_refusal(source: str) -> RouteError:
    return RouteError(f"on-policy matches only text, and {source} holds images or other media.")


def refuse_images(keywords: dict[str, Any]) -> None:
    for name in _IMAGE_KEYWORDS:
        value = keywords.get(name)
        if isinstance(value, dict):  # `generate` passes an empty one for text.
            value = value or None
        if value is not None:
            raise image_refusal(name)


def decoder_path(model: nn.Module) -> str:
    return "model.language_model" if matching.is_wrapper(model.config) else "model"


def without_tower(model: nn.Module) -> nn.Module:
    """The same decoder and head, under the names that a causal language model gives them."""
    if not matching.is_wrapper(model.config):
        return model
    decoder = model.get_submodule(decoder_path(model))
    return nn.ModuleDict({"model": decoder, "lm_head": model.get_submodule("lm_head")})
