"""Checks an update's tensors against the model's weights, since the engines skip unknown ones."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.engines import updates
from kernel_routes.models.common import matching, structure
from kernel_routes.models.common.structure import EMBEDDING, HEAD, Shape

Named = Iterable[tuple[str, Tensor]]
# Older checkpoints hold RoPE's tables, which both sides make from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_IN_A_WRAPPER = "model.language_model."
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(0|[1-9]\d*)\.(gate|up|down)_proj\.weight")


def _fits(name: str, tensor: Tensor, shape: Shape | None) -> bool:
    if shape is None:
        updates.reject(name, "the model has no such weight")
        return False
    if tuple(tensor.shape) != shape:
        updates.reject(name, f"its shape is {tuple(tensor.shape)}, not {shape}")
        return False
    return True


def _unused_prefixes(config: Any) -> tuple[str, ...]:
    """Of what a published checkpoint holds beside its language model: a draft model, or a tower."""
    first = config.num_hidden_layers
    draft_layers = range(first, first + (getattr(config, "num_nextn_predict_layers", 0) or 0))
    prefixes = [f"model.layers.{index}." for index in draft_layers]
    if matching.decoder_of(config).delta_net:
        prefixes += "mtp.", "model.visual."
    return tuple(prefixes)


class CheckpointFilter:
    """Passes on the tensors of a checkpoint or of a trainer's state dict, and rejects any other."""

    def __init__(self, config: Any, *, is_wrapper: bool = False) -> None:
        self._is_wrapper = is_wrapper
        self._unused = _unused_prefixes(config)
        self._shapes = structure.state_dict_shapes(config)
        self._is_tied = config.tie_word_embeddings

    def _shape_of(self, name: str) -> Shape | None:
        if (match := _ONE_EXPERT.fullmatch(name)) is None:
            return self._shapes.get(name)
        experts, index, projection = match.groups()
        fused = self._shapes.get(f"{experts}.down_proj")
        if fused is None or int(index) >= fused[0]:
            return None
        _, hidden, inner = fused
        return (hidden, inner) if projection == "down" else (inner, hidden)

    def __call__(self, weights: Named) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._accepted(weights):
            is_inside = self._is_wrapper and name.startswith("model.")
            yield (name.replace("model.", _IN_A_WRAPPER, 1) if is_inside else name), tensor

    def _accepted(self, weights: Named) -> Iterator[tuple[str, Tensor]]:
        table = None
        for pushed_name, tensor in weights:
            given = pushed_name.replace(_IN_A_WRAPPER, "model.")
            if given.startswith(self._unused):
                continue
            # A checkpoint of the decoder alone has no prefix.
            name = f"model.{given}" if self._shape_of(f"model.{given}") else given
            if name.endswith(_DERIVED) or not _fits(name, tensor, self._shape_of(name)):
                continue
            if not self._is_tied or name not in (EMBEDDING, HEAD):
                yield name, tensor
            elif table is None:
                table = tensor
                yield EMBEDDING, tensor  # The engines skip a tied weight's other name.
            elif not torch.equal(table, tensor.to(table)):
                updates.reject(name, "the head is tied to the embedding, and the two differ")


def filter_loads(model: nn.Module, config: Any, *, is_wrapper: bool = False) -> None:
    """Every update by checkpoint names goes through the model's `load_weights`."""
    original: Callable[..., Any] = model.load_weights  # type: ignore[assignment]
    accepted = CheckpointFilter(config, is_wrapper=is_wrapper)

    @functools.wraps(original)
    def load_weights(weights: Named, *args: Any, **kwargs: Any) -> Any:
        return original(accepted(weights), *args, **kwargs)

    vars(model)["load_weights"] = load_weights


def filter_parameters(
    model: nn.Module, weights: Named, *, aliases: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """For updates by the engine's own names, with this rank's shards."""
    parameters = model.named_parameters(remove_duplicate=not aliases)
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters}
    return ((name, tensor) for name, tensor in weights if _fits(name, tensor, shapes.get(name)))
