"""Lists a loaded model's weights, with what a token reads of each. It reads no value."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from kernel_routes.engines.coverage import LayerBytes
from kernel_routes.engines.loaded_model import LoadedModel

_ENCODERS = frozenset(
    {"visual", "vision_tower", "vision_model", "vision_encoder", "audio_tower", "audio_encoder"}
)


def is_in_encoder(name: str) -> bool:
    return bool(_ENCODERS.intersection(name.split(".")))


def _is_a(module: nn.Module, *classes: str) -> bool:
    """Compares class names, which are the same in both engines."""
    return any(kind.__name__ in classes for kind in type(module).__mro__)


def _is_head(name: str, module: nn.Module) -> bool:
    return _is_a(module, "ParallelLMHead") or "lm_head" in name.split(".")


def _chosen_share(module: Any) -> float | None:
    """The share of a layer's experts that one token reads. None for any other kind of layer."""
    count = getattr(module, "global_num_experts", None) or getattr(module, "num_experts", None)
    top_k = getattr(module, "top_k", None)
    if _is_a(module, "FusedMoE", "RoutedExperts") and count and top_k:
        return min(1.0, float(top_k / count))
    return None


def _describe(
    holders: Sequence[tuple[str, nn.Module]], parameters: Sequence[Tensor], uses_head: bool
) -> LayerBytes:
    name, module = holders[0]
    kind = str(max(parameters, key=lambda each: each.nbytes).dtype).removeprefix("torch.")
    share = 1.0
    chosen_share = _chosen_share(module)
    if is_in_encoder(name):
        share = 0
    elif chosen_share is not None:
        share = chosen_share
        kind += " experts"
    elif _is_a(module, "VocabParallelEmbedding", "Embedding") or _is_head(name, module):
        share = 1 if uses_head else 0  # A lookup reads only one row.
    nbytes = sum(parameter.nbytes for parameter in parameters)
    return LayerBytes(tuple(name for name, _ in holders), nbytes, share * nbytes, kind)


def take(loaded: LoadedModel) -> list[LayerBytes]:
    holders = defaultdict[int, list[tuple[str, nn.Module]]](list)
    parameters: dict[int, Tensor] = {}
    for name, module in loaded.model.named_modules(remove_duplicate=False):
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].append((name, module))
            parameters[id(parameter)] = parameter
    # Parameters that the same modules hold count as one layer.
    groups = defaultdict[tuple[tuple[str, nn.Module], ...], list[Tensor]](list)
    for key, parameter in parameters.items():
        groups[tuple(holders[key])].append(parameter)
    heads = [group for group in groups if any(_is_head(*holder) for holder in group)]
    if not heads and loaded.ties_embeddings:
        heads = [group for group in groups if "embed_tokens" in group[0][0].split(".")]
    return [
        _describe(group, held, loaded.is_last_stage and group in heads)
        for group, held in groups.items()
    ]
