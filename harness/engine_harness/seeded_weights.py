"""Fills a model in place of the engines' dummy weights, so that a large one needs no checkpoint.

The engines' own values are uniform and tiny: they would neither pack nor route as trained ones do.
"""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kernel_routes.engines.hooks import Hook

BACKEND = r"Harness: the experts' backend is (.+)"
_SCALE, _ROW_SPREAD, _COLUMN_SPREAD = 0.015, 0.25, 0.2
# In a MoE model. Otherwise the layers' outputs drown the token out, and all take the same experts.
_EMBEDDING_SCALE = 4.0


def write_tokenizer(folder: Path, words: int) -> Path:
    """One that the engines' benchmark clients can use: each id is a word.

    Beside a Qwen2's config, Transformers would load it as that family's own class.
    """
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {f"w{number}": number for number in range(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    kind = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(kind))
    return folder


def _values(name: str, like: Tensor, scale: float) -> Tensor:
    """Gaussian, with a log-normal scale for each row and column."""
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=like.device, dtype=torch.float32)

    *rows, columns = like.shape
    values = normal(*like.shape).mul_(normal(*rows, 1).mul_(_ROW_SPREAD).exp_())
    return values.mul_(scale * normal(columns).mul_(_COLUMN_SPREAD).exp_()).to(like.dtype)


def _backend_of(module: nn.Module) -> str:
    method: Any = module.quant_method
    backend = getattr(method, "unquantized_backend", None) or method.runner.runner_backend
    return str(backend.value)


def _adds_one(model: nn.Module, norm_name: str) -> bool:
    kind = type(model).__name__
    return "Gemma" in kind or ("Qwen3_5" in kind and "linear_attn" not in norm_name)


@torch.no_grad()
def fill(model: nn.Module) -> None:
    experts = [module for module in model.modules() if hasattr(module, "w13_weight")]
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            scale = _EMBEDDING_SCALE if experts and "embed_tokens" in name else _SCALE
            parameter.copy_(_values(name, parameter, scale))
        else:  # With a norm's scale above 1, the random layers would amplify any rounding.
            parameter.fill_("norm" in name and not _adds_one(model, name))
    if experts:
        print("Harness: the experts' backend is", ", ".join(set(map(_backend_of, experts))))


def _load_in_vllm(_: Callable[..., None], loader: Any, model: nn.Module, *__: Any) -> None:
    fill(model)


HOOKS = {
    "vllm": Hook(
        "vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.load_weights", _load_in_vllm
    ),
    "sglang": Hook(
        "sglang.srt.model_loader.loader:initialize_dummy_weights", lambda _, model: fill(model)
    ),
}
