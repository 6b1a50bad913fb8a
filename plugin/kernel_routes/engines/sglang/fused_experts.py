"""Loads the fused experts of a Transformers 5 state dict, which SGLang's loaders would skip."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.engines.hooks import Hook
from kernel_routes.engines.updates import Original

Named = Iterable[tuple[str, Tensor]]
_PLAIN_FUSIONS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
_UNQUANTIZED = (torch.bfloat16, torch.float16, torch.float32)
_MIXTRAL_BLOCK = ".block_sparse_moe."


def _plain(patterns: list[str]) -> list[str]:
    return [pattern.replace("\\", "") for pattern in patterns]


class Splitter:
    """Undoes what Transformers does to a family's checkpoint, by its registry of conversions."""

    def __init__(self, model_type: str, hidden_size: int) -> None:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        self._hidden_size = hidden_size
        self._block = ".mlp."
        # A fused tensor's suffix -> the suffixes of one expert's parts, with * for its number.
        self.parts: dict[str, list[str]] = {}
        for conversion in get_checkpoint_conversion_mapping(model_type) or ():
            sources = _plain(conversion.source_patterns)
            target = _plain(conversion.target_patterns)[0]
            steps = [type(step).__name__ for step in getattr(conversion, "operations", ())]
            if steps in _PLAIN_FUSIONS and target.endswith(("s.gate_up_proj", "s.down_proj")):
                self.parts[target] = sources
            elif sources == [_MIXTRAL_BLOCK] and target == ".mlp.":
                self._block = _MIXTRAL_BLOCK

    def _split(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        ending = next((ending for ending in self.parts if name.endswith(ending)), None)
        hidden_dim = 1 if name.endswith("down_proj") else 2
        is_stack = tensor.ndim == 3 and tensor.dtype in _UNQUANTIZED
        if ending is None or not is_stack or tensor.shape[hidden_dim] != self._hidden_size:
            yield name, tensor
            return
        prefix = name.removesuffix(ending)
        parts = self.parts[ending]
        for index, expert in enumerate(tensor):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                yield prefix + part.replace("*", str(index)), rows

    def __call__(self, weights: Named) -> Iterator[tuple[str, Tensor]]:
        for fused_name, fused in weights:
            for name, tensor in self._split(fused_name, fused):
                yield name.replace(".mlp.", self._block), tensor


def _build_model(original: Original, model_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
    model: nn.Module = original(model_config, *args, **kwargs)
    split = Splitter(model_config.hf_config.model_type, model_config.hidden_size)
    if not split.parts:
        return model
    stock: Original = model.load_weights  # type: ignore[assignment]

    @functools.wraps(stock)
    def load_weights(weights: Named, *args: Any, **kwargs: Any) -> Any:
        return stock(split(weights), *args, **kwargs)

    vars(model)["load_weights"] = load_weights
    return model


HOOK = Hook("sglang.srt.model_loader.loader:_initialize_model", _build_model, ("model_config",))
